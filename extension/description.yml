# The entry for DuckDB's community extensions. README.md says what a submission has to add.
extension:
  name: hashdb
  description: Nearest neighbours from a hashdb store's index, by learned hash codes, by cosine, or by a blend
  version: 0.3.0
  language: C
  build: cmake
  license: MIT
  requires_toolchains: python3
  excluded_platforms: wasm_mvp;wasm_eh;wasm_threads;windows_amd64;windows_amd64_mingw;windows_arm64

docs:
  hello_world: |
    ATTACH 'shop.duckdb' AS shop (READ_ONLY);
    USE shop;
    FROM hashdb_nearest('image', (SELECT vector FROM hashdb_features LIMIT 1), k := 5, rank := 'cosine');
  extended_description: |
    hashdb is similarity search inside a DuckDB file. Its Python package writes a store, and this extension searches
    the store's index from any DuckDB client.
