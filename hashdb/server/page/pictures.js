// A chosen file as a picture that is small enough to send.

import { Problem } from "./api.js";

/** A smaller file goes as it is, and so finds its stored copy at distance 0. */
const SMALL_BYTES = 2 ** 20;
/** For a format that the server may read and this browser does not, such as HEIC or TIFF. */
const MOST_BYTES = 10 * 2 ** 20;
/** Models see a few hundred pixels a side. */
const SIDE = 1024;

/** As a data URL. @param {File} file @returns {Promise<string>} */
export async function shrunk(file) {
  const bitmap = file.size > SMALL_BYTES ? await createImageBitmap(file).catch(() => null) : null;
  if (!bitmap && file.size > MOST_BYTES) {
    throw new Problem(`This browser cannot open ${file.name} to shrink it. Save it as a JPEG or a PNG.`);
  }
  const blob = bitmap ? await jpeg(bitmap) : file;
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onerror = () => reject(new Problem(`${file.name} cannot be read as a file.`));
    reader.onload = () => resolve(String(reader.result));
    reader.readAsDataURL(blob);
  });
}

/** Transparent parts are laid on white, as the server does. @param {ImageBitmap} bitmap */
function jpeg(bitmap) {
  const scale = Math.min(1, SIDE / Math.max(bitmap.width, bitmap.height));
  const canvas = new OffscreenCanvas(Math.ceil(bitmap.width * scale), Math.ceil(bitmap.height * scale));
  const pen = /** @type {OffscreenCanvasRenderingContext2D} */ (canvas.getContext("2d"));
  pen.fillStyle = "white";
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.imageSmoothingQuality = "high";
  pen.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  bitmap.close();
  return canvas.convertToBlob({ type: "image/jpeg", quality: 0.92 });
}
