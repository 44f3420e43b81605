/* Lists and max-heaps of keys. A hit's key is its distance's bits << 32 | its arrival, so keys sort as hits do. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

/* Start it at zero, and end by freeing `keys`. */
typedef struct {
    uint64_t *keys;
    size_t count, room;
    bool out_of_memory; /* so a key is missing */
} Keys;

static inline void add_key(Keys *list, uint64_t key) {
    if (list->count == list->room) {
        uint64_t *grown = realloc(list->keys, (2 * list->room + 64) * sizeof *grown);
        list->out_of_memory |= !grown;
        if (!grown) return;
        list->keys = grown, list->room = 2 * list->room + 64;
    }
    list->keys[list->count++] = key;
}

static inline void sift_down(uint64_t *heap, size_t count, size_t at, uint64_t key) {
    for (size_t child; (child = 2 * at + 1) < count; at = child) {
        child += heap[child + (child + 1 < count)] > heap[child];
        if (heap[child] <= key) break;
        heap[at] = heap[child];
    }
    heap[at] = key;
}

static inline void make_heap(uint64_t *heap, size_t count) {
    for (size_t at = count / 2; at--;) sift_down(heap, count, at, heap[at]);
}

static inline uint64_t pop_key(uint64_t *heap, size_t *count) {
    uint64_t top = heap[0];
    --*count;
    sift_down(heap, *count, 0, heap[*count]);
    return top;
}

/* Keeps the k lowest. They are a plain list until there are k, so a huge k costs only the rows found. Then they are a
 * heap, and this is true. */
static inline bool keep_lowest(Keys *best, size_t k, uint64_t key) {
    if (best->count < k) {
        add_key(best, key);
        if (best->count == k) make_heap(best->keys, k);
    } else if (key < best->keys[0]) {
        sift_down(best->keys, k, 0, key);
    }
    return best->count == k;
}

static inline void sort_keys(Keys *list) {
    make_heap(list->keys, list->count);
    for (size_t left = list->count; left;) {
        uint64_t last = pop_key(list->keys, &left);
        list->keys[left] = last;
    }
}
