// SPAN positions of one KV head, laid out as panels, so that attention is two dense products.
#pragma once
#include "dense.h"

constexpr Int SPAN = 128;  // spans start at its multiples, so neither pages, chunks nor batches reorder a sum

// Where the positions of a span lie in the cache.
struct Places {
    const char *keys[SPAN], *values[SPAN];
    Range range = {};
};

template <typename Format>
struct Span {
    using Item = typename Format::Item;
    static constexpr Int PER_WORD = 4 / sizeof(Item), VALUE_PANEL_BYTES = SPAN / PER_WORD * WORD_ROW;

    Int key_size, value_size, key_words;
    char *key_panels, *value_panels;

    static Int bytes(Int key_size, Int value_size) {
        return SPAN * (round_up(key_size, 2 * LANES) + round_up(value_size, PANEL)) * sizeof(Item);
    }

    Span(Int key_size, Int value_size, Scratch& scratch)
        : key_size(key_size), value_size(value_size), key_words(round_up(divide_up(key_size, PER_WORD), LANES)) {
        key_panels = scratch.take<char>(SPAN * key_words * 4);
        value_panels = scratch.take<char>(divide_up(value_size, PANEL) * VALUE_PANEL_BYTES);
    }

    // Here and below, ranges are in whole panels of positions. Meanwhile it fetches the span that comes `next`.
    APART void lay_out(const Places& places, const Places& next) {
        Int fetched = next.range.first;
        auto fetch_next = [&, key_bytes = key_size * (Int)sizeof(Item), value_bytes = value_size * (Int)sizeof(Item)](Int count) INLINED {
            for (Int stop = std::min(fetched + count, next.range.stop); fetched < stop; fetched++) {
                for (Int b = 0; b < key_bytes; b += LINE_BYTES) __builtin_prefetch(next.keys[fetched] + b, 0, 2);
                for (Int b = 0; b < value_bytes; b += LINE_BYTES) __builtin_prefetch(next.values[fetched] + b, 0, 2);
            }
        };
        for (Int s = places.range.first; s < places.range.stop; s += LANES) {
            fetch_next(LANES / 2);
            lay_out_keys((const Item* const*)places.keys + s, key_panels + s / PANEL * key_words * WORD_ROW + s % PANEL * 4);
            fetch_next(LANES / 2);
            lay_out_values((const Item* const*)places.values + s, value_panels + s / PER_WORD * WORD_ROW);
        }
        fetch_next(SPAN);
    }

    // queries is [steps, count, STEP_BYTES], and scores [panels of positions, count, PANEL].
    APART void score(const char* queries, Int count, Range range, Floats* scores) const {
        for (Int panel = range.first / PANEL; panel < range.stop / PANEL; panel++)
            multiply(key_panels + panel * key_words * WORD_ROW, queries, divide_up(key_size, Format::STEP), count, scores + panel * count * PANEL_VECTORS);
    }

    // weights is [steps of positions, count, STEP_BYTES], and mixed [panels of features, count, PANEL].
    APART void mix(const char* weights, Int count, Range range, Floats* mixed) const {
        const char* at = value_panels + range.first / PER_WORD * WORD_ROW;
        weights += range.first / Format::STEP * count * STEP_BYTES;
        for (Int d = 0; d < value_size; d += PANEL, at += VALUE_PANEL_BYTES, mixed += count * PANEL_VECTORS)
            multiply(at, weights, (range.stop - range.first) / Format::STEP, count, mixed);
    }

  private:
    static APART void multiply(const char* panel, const char* inputs, Int steps, Int count, Floats* sums) {
        multiply_dense_step<Format, Sums::START>(panel, inputs, count, sums);
        for (Int step = 1; step < steps; step++)
            multiply_dense_step<Format>(panel + step * Format::PANEL_STEP_BYTES, inputs + step * count * STEP_BYTES, count, sums);
    }

    // This and the next take LANES positions.
    INLINE void lay_out_keys(const Item* const* keys, char* to) const {
        for (Int d = 0, size = key_size; d < size; d += LANES * PER_WORD, to += LANES * WORD_ROW) {
            Floats rows[LANES];
            if (d + LANES * PER_WORD <= size) {
                UNROLLED for (int n = 0; n < LANES; n++) rows[n] = load(keys[n] + d);
            } else {
                Floats ends[LANES];
                for (int n = 0; n < LANES; n++) ends[n] = load(keys[n] + d, size - d);
                UNROLLED for (int n = 0; n < LANES; n++) rows[n] = ends[n];
            }
            transpose(rows);
            UNROLLED for (int n = 0; n < LANES; n++) store(to + n * WORD_ROW, rows[n]);
        }
    }

    INLINE void lay_out_values(const Item* const* values, char* to) const {
        auto lay_out_panel = [&](Int first, Int size) INLINED {
            UNROLLED for (int s = 0; s < LANES; s += PER_WORD)
                UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                    Int d = first + v * LANES, left = size - v * LANES;
                    Words words = (Words)load_wide(values[s + PER_WORD - 1] + d, left);
                    if constexpr (PER_WORD == 2) words |= extend(load<Halves>(values[s] + d, left));
                    store(to + s / PER_WORD * WORD_ROW + v * VECTOR_BYTES, words);
                }
        };
        for (Int first = 0, size = value_size; first < size; first += PANEL, to += VALUE_PANEL_BYTES)
            first + PANEL <= size ? lay_out_panel(first, PANEL) : lay_out_panel(first, size - first);
    }
};
