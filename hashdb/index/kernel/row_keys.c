#include "row_keys.h"

#include <string.h>

bool read_row_keys(ArrayFile *file, RowKeys *keys) {
    size_t rows = array_length(file, "arrivals", 4), size = array_length(file, "id_text", 1);
    *keys = (RowKeys){.file = file,
                      .rows = rows,
                      .arrivals = take_unchecked(file, "arrivals", 4, rows, 1),
                      .id_order = take_unchecked(file, "id_order", 4, rows, 1)};
    if (array_length(file, "ids", 8)) {
        keys->ids = take_unchecked(file, "ids", 8, rows, 1);
    } else {
        keys->id_starts = take_unchecked(file, "id_starts", 8, rows + 1, 1);
        keys->id_text = (Text){take_unchecked(file, "id_text", 1, size, 1), size};
    }
    return rows > 0 && is_sound(file);
}

static int64_t checked(const RowKeys *keys, const uint32_t *item) { return INTACT(keys->file, item, 1) ? *item : 0; }

/* Arrivals rise by at least one a row, so the gaps among them bound the row. With none, it is found at once. */
size_t row_with_arrival(const RowKeys *keys, int64_t arrival) {
    if (arrival < 0 || arrival > UINT32_MAX) return SIZE_MAX;
    int64_t last = (int64_t)keys->rows - 1;
    int64_t low = last - (checked(keys, keys->arrivals + last) - arrival);
    int64_t high = arrival - checked(keys, keys->arrivals);
    low = low < 0 ? 0 : low;
    high = high > last ? last : high;
    while (low <= high) {
        int64_t middle = low + (high - low) / 2, found = checked(keys, keys->arrivals + middle);
        if (found == arrival) return (size_t)middle;
        if (found < arrival)
            low = middle + 1;
        else
            high = middle - 1;
    }
    return SIZE_MAX;
}

Id id_of(const RowKeys *keys, size_t row) {
    if (row < keys->rows && keys->ids && INTACT(keys->file, keys->ids + row, 1)) return (Id){.number = keys->ids[row]};
    if (row < keys->rows && !keys->ids && INTACT(keys->file, keys->id_starts + row, 2)) {
        uint64_t start = (uint64_t)keys->id_starts[row], end = (uint64_t)keys->id_starts[row + 1];
        if (start <= end && end <= keys->id_text.size && intact(keys->file, keys->id_text.bytes + start, end - start))
            return (Id){.text = {keys->id_text.bytes + start, end - start}};
    }
    keys->file->damaged = true;
    return (Id){0};
}

static int compare_ids(Id a, Id b) {
    if (a.number != b.number) return a.number > b.number ? 1 : -1;
    size_t shared = a.text.size < b.text.size ? a.text.size : b.text.size;
    int order = shared ? memcmp(a.text.bytes, b.text.bytes, shared) : 0;
    return order ? order : (a.text.size > b.text.size) - (a.text.size < b.text.size);
}

size_t row_with_id(const RowKeys *keys, Id id) {
    for (size_t low = 0, high = keys->rows; low < high;) {
        size_t middle = low + (high - low) / 2, row = (size_t)checked(keys, keys->id_order + middle);
        int order = compare_ids(id_of(keys, row), id);
        if (!order) return row < keys->rows ? row : SIZE_MAX;
        if (order < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return SIZE_MAX;
}
