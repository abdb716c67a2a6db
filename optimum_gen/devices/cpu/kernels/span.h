// SPAN positions of one KV head, laid out as panels, so that attention is two dense products.
#pragma once
#include "dense.h"

constexpr Int SPAN = 128;  // spans start at its multiples, so neither pages, chunks nor batches reorder a sum

// Where the positions of a span lie in the cache.
struct Places {
    typedef Int Addresses __attribute__((vector_size(VECTOR_BYTES)));
    const char *keys[SPAN + LANES], *values[SPAN + LANES];
    Range range = {};

    // It may write a few more than `count`.
    static INLINE void fill(const char** places, const char* first, Int stride, Int count) {
        Addresses some;
        UNROLLED for (int n = 0; n < LANES / 2; n++) some[n] = (Int)first + n * stride;
        for (Int n = 0; n < count; n += LANES / 2, some += LANES / 2 * stride) store(places + n, some);
    }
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
        : key_size(key_size), value_size(value_size), key_words(round_up(key_size, std::max<Int>(LANES * PER_WORD, Format::STEP)) / PER_WORD) {
        key_panels = scratch.take<char>(SPAN * key_words * 4);
        value_panels = scratch.take<char>(divide_up(value_size, PANEL) * VALUE_PANEL_BYTES);
    }

    // Here and below, ranges are in whole panels of positions.
    // A span that is read only once is laid out piece by piece as it is multiplied, in memory that stays in the L1 cache.
    APART void start(const Places& own, const Places& next, bool is_read_once) {
        places = &own, upcoming = &next, unfetched = next.range, is_laid_out = !is_read_once;
        pace = 8 * LINE_BYTES * divide_up(next.range.stop - next.range.first, std::max<Int>(own.range.stop - own.range.first, 1));
        for (Int s = own.range.first; s < own.range.stop && is_laid_out; s += LANES) lay_out_keys(s, key_place(s));
        for (Int s = own.range.first; s < own.range.stop && is_laid_out; s += LANES) lay_out_values(s, value_place(s));
    }

    // queries is [steps, count, STEP_BYTES], and scores [panels of positions, count, PANEL].
    APART void score(const char* queries, Int count, Range range, Floats* scores) {
        for (Int s = range.first; s < range.stop; s += PANEL) {
            for (Int n = 0; n < PANEL && !is_laid_out; n += LANES) lay_out_keys(s + n, key_place(n));
            multiply(key_place(is_laid_out ? s : 0), queries, divide_up(key_size, Format::STEP), count, scores + s / LANES * count, true);
        }
    }

    // weights is [steps of positions, count, STEP_BYTES], and mixed [panels of features, count, PANEL].
    APART void mix(const char* weights, Int count, Range range, Floats* mixed) {
        for (Int s = range.first, piece = is_laid_out ? range.stop - s : PANEL; s < range.stop; s += piece) {
            for (Int n = 0; n < PANEL && !is_laid_out; n += LANES) lay_out_values(s + n, value_place(n));
            const char *at = value_place(is_laid_out ? s : 0), *inputs = weights + s / Format::STEP * count * STEP_BYTES;
            for (Int d = 0; d < value_size; d += PANEL, at += VALUE_PANEL_BYTES)
                multiply(at, inputs, piece / Format::STEP, count, mixed + d / LANES * count, s == range.first);
        }
    }

  private:
    const Places *places = nullptr, *upcoming = nullptr;
    Range unfetched = {};
    Int pace = 0;  // bytes that are fetched at a time
    bool is_laid_out = false;

    char* key_place(Int s) const { return key_panels + s / PANEL * key_words * WORD_ROW + s % PANEL * 4; }
    char* value_place(Int s) const { return value_panels + s / PER_WORD * WORD_ROW; }

    // The next span is fetched a little at a time throughout this one's work, so that memory is never idle.
    INLINE void fetch_upcoming() {
        const Int key_bytes = key_size * sizeof(Item), value_bytes = value_size * sizeof(Item);
        for (Int bytes = 0; bytes < pace && unfetched.first < unfetched.stop; bytes += key_bytes + value_bytes) {
            const char *key = upcoming->keys[unfetched.first], *value = upcoming->values[unfetched.first++];
            fetch(key, key_bytes), fetch(value, value_bytes);
        }
    }

    APART void multiply(const char* panel, const char* inputs, Int steps, Int count, Floats* sums, bool starts) {
        for (Int step = 0; step < steps; step++, panel += Format::PANEL_STEP_BYTES, inputs += count * STEP_BYTES) {
            fetch_upcoming();
            if (starts && !step) multiply_dense_step<Format, Sums::START>(panel, inputs, count, sums);
            else multiply_dense_step<Format>(panel, inputs, count, sums);
        }
    }

    // This and the next take the LANES positions from `start` on.
    APART void lay_out_keys(Int start, char* to) {
        const Item* const* keys = (const Item* const*)places->keys + start;
        for (Int d = 0, size = key_size; d < key_words * PER_WORD; d += LANES * PER_WORD, to += LANES * WORD_ROW) {
            fetch_upcoming();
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

    APART void lay_out_values(Int start, char* to) {
        const Item* const* values = (const Item* const*)places->values + start;
        auto lay_out_panel = [&](Int first, Int size) INLINED {
            fetch_upcoming();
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
