// SPAN positions of one KV head, laid out as panels, so that attention is two dense products.
#pragma once
#include "dense.h"
#include "team.h"

constexpr Int SPAN = 128;  // spans start at its multiples, so neither pages, chunks nor batches reorder a sum

template <typename Format>
struct Span {
    using Item = typename Format::Weight;
    static constexpr Int PER_WORD = Format::PER_WORD, VALUE_PANEL_BYTES = SPAN / PER_WORD * WORD_ROW;

    Int key_size, value_size, key_words;
    char *key_panels, *value_panels;
    const Item *keys[SPAN], *values[SPAN];  // where each position lies in the cache

    static Int bytes(Int key_size, Int value_size) {
        return SPAN * (round_up(key_size, 2 * LANES) + round_up(value_size, PANEL)) * sizeof(Item);
    }

    Span(Int key_size, Int value_size, Scratch& scratch)
        : key_size(key_size), value_size(value_size), key_words(round_up(divide_up(key_size, PER_WORD), LANES)) {
        key_panels = scratch.take<char>(SPAN * key_words * 4);
        value_panels = scratch.take<char>(divide_up(value_size, PANEL) * VALUE_PANEL_BYTES);
    }

    // Here and below, ranges are in whole panels of positions.
    APART void lay_out(Range range) {
        for (Int s = range.first; s < range.stop; s += LANES) {
            char* to = key_panels + s / PANEL * key_words * WORD_ROW + s % PANEL * 4;
            for (Int d = 0; d < key_size; d += LANES * PER_WORD) {
                Floats rows[LANES];
                if (d + LANES * PER_WORD <= key_size) {
                    UNROLLED for (int n = 0; n < LANES; n++) rows[n] = load(keys[s + n] + d);
                } else {
                    Floats ends[LANES];
                    for (int n = 0; n < LANES; n++) ends[n] = load(keys[s + n] + d, key_size - d);
                    UNROLLED for (int n = 0; n < LANES; n++) rows[n] = ends[n];
                }
                transpose(rows);
                UNROLLED for (int n = 0; n < LANES; n++) store(to + (d / PER_WORD + n) * WORD_ROW, rows[n]);
            }
        }
        for (Int s = range.first, size = value_size; s < range.stop; s += PER_WORD) {
            const Item *first = values[s], *last = values[s + PER_WORD - 1];
            char* to = value_panels + s / PER_WORD * WORD_ROW;
            for (Int panel = 0; panel < size; panel += PANEL, to += VALUE_PANEL_BYTES)
                UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                    Int d = panel + v * LANES;
                    Words words = (Words)load_wide(last + d, size - d);
                    if constexpr (PER_WORD == 2) words |= extend(load<Halves>(first + d, size - d));
                    store(to + v * VECTOR_BYTES, words);
                }
        }
    }

    // scores is [count, SPAN].
    void score(const char* const* queries, Int count, Range range, float* scores) const {
        for (Int s = range.first; s < range.stop; s += PANEL) {
            DensePanel panel{key_panels + s / PANEL * key_words * WORD_ROW, 0, divide_up(key_size, PER_WORD)};
            multiply_in_tiles<Format>(panel, queries, count, scores + s, SPAN);
        }
    }

    void mix(const char* const* weights, Int count, Range range, float* mixed, Int stride) const {
        const char* at = value_panels + range.first / PER_WORD * WORD_ROW;
        for (Int d = 0; d < value_size; d += PANEL, at += VALUE_PANEL_BYTES) {
            DensePanel panel{at, range.first, (range.stop - range.first) / PER_WORD};
            multiply_in_tiles<Format>(panel, weights, count, mixed + d, stride);
        }
    }
};
