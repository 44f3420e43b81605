// A query is a title, perhaps a picture to show beside it, and its `fields` of a search request.

export const like = (id, picture) => ({ title: `More like ${id}`, picture, fields: { id } });

export const modalitiesFor = (info, content) =>
  Object.keys(info.modalities).filter((name) => info.modalities[name].content === content);

export const modalitiesForWords = (info) => [
  ...modalitiesFor(info, "text"),
  ...Object.keys(info.modalities).filter((name) => info.modalities[name].takes_words),
];

// The ways of typing a query that this store allows, the most useful first.
export function modes(info) {
  const texts = modalitiesForWords(info);
  // The codes of pictures were not learned from words.
  const ranked = (modality) => (info.modalities[modality].takes_words && info.keep_features ? { rank: "cosine" } : {});
  return [
    ...texts.map((modality) => ({
      name: texts.length > 1 ? `Words: ${modality}` : "Words",
      hint: "Type a few words",
      read: (words) => ({ title: `Nearest to “${words}”`, fields: { modality, texts: [words], ...ranked(modality) } }),
    })),
    { name: "Id", hint: "An item's id", read: (id) => like(info.id_type === "VARCHAR" ? id : id.trim()) },
    ...modalitiesFor(info, null).map((modality) => ({
      name: `Vector: ${modality}`,
      hint: `${info.modalities[modality].width} numbers, with commas or spaces between`,
      read: (text) => ({ title: "Nearest to your vector", fields: { modality, vectors: [numbers(text)] } }),
    })),
  ];
}

// What is not a number stays a string, so that the server says which value is wrong.
const numbers = (text) =>
  (text.match(/[^\s,[\]]+/g) ?? []).map((word) => (Number.isFinite(Number(word)) ? Number(word) : word));

export function byPicture(file, modality) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onerror = () => reject(new Error(`${file.name} cannot be read as a file.`));
    reader.onload = () => {
      const pictures = [reader.result.split(";base64,")[1] ?? ""];
      resolve({ title: `Nearest to ${file.name}`, picture: reader.result, fields: { modality, pictures } });
    };
    reader.readAsDataURL(file);
  });
}
