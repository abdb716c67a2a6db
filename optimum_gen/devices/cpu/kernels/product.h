// A linear layer, in two operations: its activations are prepared, then multiplied.
//
// With `choices`, each row goes to its own one of `count` matrices of one shape, which are numbered from `first`.
// A row that chose another number gives zeros.
#pragma once
#include "compact.h"
#include "dense.h"
#include "halves.h"
#include "integer.h"
#include "team.h"

struct Matrices {
    const Matrix* all;
    const Int* choices;
    Int first, count;

    Int of_row(Int row) const {
        return !choices ? 0 : choices[row] >= first && choices[row] < first + count ? choices[row] - first : count;
    }
};

// input is [tokens, inputs], and a token makes `copies` rows of `prepared`. Each row is rounded by itself.
struct Prepare {
    Matrices matrices;
    const float* input;
    char* prepared;
    Int tokens, copies, inputs, row_bytes;

    void run(Team& team) const {
        auto [first, stop] = team.share(tokens);
        for (Int row = first * copies; row < stop * copies; row++) {
            if (matrices.of_row(row) == matrices.count) continue;
            const Matrix& matrix = matrices.all[matrices.of_row(row)];
            const float* x = input + row / copies * inputs;
            if (matrix.order || matrix.padded_columns != matrix.columns) x = arranged(matrix, x);
            convert(matrix, x, prepared + row * row_bytes);
        }
    }

    static const float* arranged(const Matrix& matrix, const float* x) {
        float* padded = Scratch(matrix.padded_columns * sizeof(float)).take<float>(matrix.padded_columns);
        std::fill_n(padded, matrix.padded_columns, 0.f);
        float* group = padded;
        for (Int first = 0; first < matrix.columns; first += matrix.group, group += matrix.padded_group)
            for (Int k = first; k < std::min(first + matrix.group, matrix.columns); k++)
                group[k - first] = x[matrix.order ? matrix.order[k] : k];
        return padded;
    }

    static void convert(const Matrix& matrix, const float* x, char* to) {
        Int size = matrix.padded_columns;
        if (matrix.form == FLOATS) std::memcpy(to, x, size * sizeof(float));
#if defined(__AVX512BF16__)
        for (Int k = 0; k < size && matrix.form == HALVES; k += LANES) {
            Floats values = load(x + k, size - k);
            if (matrix.codec == FLOAT8) values = HalfPanel<FLOAT8>::paired(values);
            if (matrix.codec == TABLE4) values = HalfPanel<TABLE4>::paired(values);
            store((Half*)to + k, RoundedHalves::keep(values));
        }
#endif
#if defined(__AVX2__)
        if (matrix.form == BLOCKS) round_row(x, size / BLOCK, matrix.codec, (Block*)to);
#endif
    }
};

struct Multiply {
    Matrices matrices;
    const char* prepared;
    float* output;
    Int rows, row_bytes;

    static constexpr Int PASS_ROWS = 24;
    static constexpr Int NEAR_BYTES = 1 << 14, CACHED_BYTES = 1 << 19, FEWEST_CACHED = 4 * PASS_ROWS;

    struct Job {
        Int matrix, first, count;  // of the rows, sorted by matrix
    };

    struct Panel {
        Int index;
        const char* weights;
        bool is_compact;
        Int ahead = AHEAD;  // from there to the weights that come next
    };

    // The start of a thread's share of the weights, where that does not depend on the rows.
    Range first_weights(const Team& team) const {
        if (matrices.choices) return {};
        const Matrix& matrix = *matrices.all;
        auto [first, stop] = team.share(divide_up(matrix.outputs, PANEL));
        Int start = (Int)matrix.panel(first);
        return {start, std::min((Int)matrix.panel(stop), start + CACHED_BYTES / 4)};
    }

    // Each thread sorts the rows for itself, which is quicker than waiting for one that does.
    void run(Team& team) const {
        for (Int at = 0; at < std::min(rows * row_bytes, NEAR_BYTES); at += LINE_BYTES) __builtin_prefetch(prepared + at);
        Int kinds = matrices.count + 1, most = std::max(CACHED_BYTES / row_bytes / PASS_ROWS * PASS_ROWS, FEWEST_CACHED);
        Int most_jobs = kinds + rows / most, job_count = 0;
        Int plain_bytes = rows > PASS_ROWS ? matrices.all->panel_bytes : 0;
        Scratch scratch((rows + kinds) * sizeof(Int) + most_jobs * sizeof(Job) + plain_bytes);
        Int *sorted = scratch.take<Int>(rows), *places = scratch.take<Int>(kinds);
        Job* jobs = scratch.take<Job>(most_jobs);
        [[maybe_unused]] char* plain = scratch.take<char>(plain_bytes);
        std::fill_n(places, kinds, 0);
        for (Int row = 0; row < rows; row++) places[matrices.of_row(row)]++;
        for (Int matrix = 0, first = 0; matrix < kinds; matrix++) {
            Int count = std::exchange(places[matrix], first);
            for (Int done = 0; done < count && matrix < matrices.count; done += most)
                jobs[job_count++] = {matrix, first + done, std::min(most, count - done)};
            first += count;
        }
        for (Int row = 0; row < rows; row++) sorted[places[matrices.of_row(row)]++] = row;

        Int outputs = matrices.all->outputs, panels = divide_up(outputs, PANEL);
        for (Int index = places[matrices.count - 1] + team.rank; index < rows; index += team.size)
            std::fill_n(output + sorted[index] * outputs, outputs, 0.f);
        team.each(job_count * panels, [&](Int task) {
            auto [number, first, count] = jobs[task / panels];
            const Matrix& matrix = matrices.all[number];
            Panel panel = {task % panels, matrix.panel(task % panels), matrix.starts != nullptr};
#if defined(__AVX512BF16__)
            if (panel.is_compact && count > PASS_ROWS && matrix.panel_bytes <= plain_bytes) {  // once, for all of them
                CompactPanel{panel.weights, matrix.panel_bytes / RUN_BYTES}.expand(plain);
                panel = {panel.index, plain, false, matrix.panel(panel.index + 1) - plain};
            }
#endif
            for (Int done = 0; done < count; done += PASS_ROWS)
                pass(matrix, panel, sorted + first + done, std::min(PASS_ROWS, count - done));
        });
    }

    void pass(const Matrix& matrix, Panel panel, const Int* own_rows, Int count) const {
        const char* inputs[PASS_ROWS];
        Int first = panel.index * PANEL, left = matrix.outputs - first;
        Floats sums[PASS_ROWS * PANEL_VECTORS];
        for (Int r = 0; r < count; r++) {
            inputs[r] = prepared + own_rows[r] * row_bytes;
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) sums[r * PANEL_VECTORS + v] = Floats{};
        }
        sum(matrix, panel, inputs, count, sums);
        for (Int k = 0; k < std::min<Int>(PANEL, left); k += LANES) {
            Floats bias = matrix.bias ? load(matrix.bias + first + k, left - k) : Floats{};
            for (Int r = 0; r < count; r++)
                store(output + own_rows[r] * matrix.outputs + first + k, sums[r * PANEL_VECTORS + k / LANES] + bias, left - k);
        }
    }

    static void sum(const Matrix& matrix, Panel panel, const char* const* inputs, Int count, Floats* sums) {
        const char* weights = panel.weights;
        DensePanel dense{weights, 0, matrix.panel_bytes / WORD_ROW, panel.ahead};
#if defined(__AVX512BF16__)
        CompactPanel compact{weights, matrix.panel_bytes / RUN_BYTES};
        if (panel.is_compact) return multiply_in_tiles<RoundedHalves>(compact, inputs, count, (float*)sums, PANEL);
        if (matrix.form == HALVES && matrix.codec == FLOAT8) return HalfPanel<FLOAT8>::multiply(matrix, weights, inputs, count, sums);
        if (matrix.form == HALVES && matrix.codec == TABLE4) return HalfPanel<TABLE4>::multiply(matrix, weights, inputs, count, sums);
        if (matrix.form == HALVES) return multiply_in_tiles<RoundedHalves>(dense, inputs, count, (float*)sums, PANEL);
#endif
#if defined(__AVX2__)
        if (matrix.form == BLOCKS && matrix.codec == INT8) return IntegerPanel<INT8>::multiply(matrix, weights, inputs, count, sums);
        if (matrix.form == BLOCKS) return IntegerPanel<INT4>::multiply(matrix, weights, inputs, count, sums);
#endif
        switch (matrix.codec) {
            case FLOAT32: return multiply_in_tiles<Float32>(dense, inputs, count, (float*)sums, PANEL);
            case BFLOAT16: return multiply_in_tiles<WidenedHalves>(dense, inputs, count, (float*)sums, PANEL);
            case INT8: return Dequantizer<INT8>::multiply(matrix, weights, inputs, count, sums);
            case FLOAT8: return Dequantizer<FLOAT8>::multiply(matrix, weights, inputs, count, sums);
            case INT4: return Dequantizer<INT4>::multiply(matrix, weights, inputs, count, sums);
            case TABLE4: return Dequantizer<TABLE4>::multiply(matrix, weights, inputs, count, sums);
        }
    }
};
