# For DuckDB's own build of community extensions, which runs CMake and then adds the footer and its signature.
# `make extension` does without it.
cmake_minimum_required(VERSION 3.12)
project(hashdb LANGUAGES C)

set(DUCKDB_HEADERS "${CMAKE_CURRENT_SOURCE_DIR}/../build/duckdb" CACHE PATH "Has duckdb.h and duckdb_extension.h")
set(KERNEL "${CMAKE_CURRENT_SOURCE_DIR}/../hashdb/index/kernel")
file(GLOB SOURCES CONFIGURE_DEPENDS src/*.c "${KERNEL}/*.c")
find_package(Threads REQUIRED)

add_library(hashdb SHARED ${SOURCES})
set_target_properties(hashdb PROPERTIES C_VISIBILITY_PRESET hidden)
target_compile_definitions(hashdb PRIVATE DUCKDB_EXTENSION_NAME=hashdb)
target_include_directories(hashdb PRIVATE "${KERNEL}")
target_include_directories(hashdb SYSTEM PRIVATE "${DUCKDB_HEADERS}")
target_link_libraries(hashdb PRIVATE Threads::Threads m)
