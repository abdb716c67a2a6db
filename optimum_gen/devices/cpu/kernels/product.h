// A linear layer, in two operations: its activations are prepared, then multiplied.
//
// With `choices`, each row goes to its own one of `count` matrices of one shape, which are numbered from `first`.
// A row that chose another number gives zeros.
#pragma once
#include "compact.h"
#include "dense.h"
#include "dequantized.h"
#include "halves.h"
#include "integer.h"
#include "rows.h"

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
            fetch(x, std::min<Int>(inputs * sizeof(float), NEAR_BYTES));
            fetch_to_write(prepared + row * row_bytes, std::min(row_bytes, NEAR_BYTES));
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
            if (matrix.codec == FLOAT8) values = ToHalves<FLOAT8>::paired(values);
            if (matrix.codec == TABLE4) values = ToHalves<TABLE4>::paired(values);
            store((Half*)to + k, InHalves::keep(values));
        }
#endif
#if defined(__AVX2__)
        if (matrix.form == BLOCKS) round_row(x, size / BLOCK, matrix.codec, (Block*)to);
#endif
    }
};

// With `ups`, it is the first half of a gated MLP: activation(x @ matrices) * (x @ ups), with neither written out.
struct Multiply {
    Matrices matrices;
    const Matrix* ups;
    Activation activation;
    const char* prepared;
    float* output;
    Int rows, row_bytes;

    static constexpr Int FETCHED_BYTES = 1 << 17, SMALL_BYTES = 1 << 22, FEWEST_OWN_ROWS = 32;

    struct Job {
        Int matrix, first, count;  // of the rows, sorted by matrix
    };

    // The start of a thread's share of the weights, where that does not depend on the rows.
    Range first_weights(const Team& team) const {
        if (matrices.choices || job_count(rows, team) > 1) return {};
        const Matrix& matrix = *matrices.all;
        auto [first, stop] = team.share(divide_up(matrix.outputs, PANEL));
        Int start = (Int)matrix.panel(first);
        return {start, std::min((Int)matrix.panel(stop), start + FETCHED_BYTES)};
    }

    // Threads share out the rows of a small matrix, since its activations would cost more to pass between cores
    // than its weights do, and it may have fewer panels than there are threads.
    Int job_count(Int count, const Team& team) const {
        const Matrix& matrix = *matrices.all;
        bool is_small = !matrices.choices && matrix.panel_bytes * divide_up(matrix.outputs, PANEL) <= SMALL_BYTES;
        Int fewest = divide_up(count, MOST_STAGED_ROWS);
        return is_small ? std::max(fewest, std::min(round_up(fewest, team.size), count / FEWEST_OWN_ROWS)) : fewest;
    }

    // Each thread sorts the rows for itself, which is quicker than waiting for one that does.
    void run(Team& team) const {
        Int kinds = matrices.count + 1, most_jobs = kinds + rows / FEWEST_OWN_ROWS, most_rows = std::min(rows, MOST_STAGED_ROWS);
        Scratch scratch((rows + kinds) * sizeof(Int) + most_jobs * sizeof(Job) + Staged::bytes(most_rows, row_bytes));
        Int *sorted = scratch.take<Int>(rows), *places = scratch.take<Int>(kinds), jobs_made = 0;
        Job* jobs = scratch.take<Job>(most_jobs);
        std::fill_n(places, kinds, 0);
        for (Int row = 0; row < rows; row++) places[matrices.of_row(row)]++;
        for (Int matrix = 0, first = 0; matrix < kinds; matrix++) {
            Int count = std::exchange(places[matrix], first);
            for (Int n = 0, cuts = count && matrix < matrices.count ? job_count(count, team) : 0; n < cuts; n++) {
                Range own = part(count, n, cuts);
                jobs[jobs_made++] = {matrix, first + own.first, own.stop - own.first};
            }
            first += count;
        }
        for (Int row = 0; row < rows; row++) sorted[places[matrices.of_row(row)]++] = row;

        Int outputs = matrices.all->outputs, panels = divide_up(outputs, PANEL), staged_job = -1;
        for (Int index = places[matrices.count - 1] + team.rank; index < rows; index += team.size)
            std::fill_n(output + sorted[index] * outputs, outputs, 0.f);
        Staged staged(most_rows, row_bytes, scratch);
        team.each(jobs_made * panels, [&](Int task) {
            const Job& job = jobs[task / panels];
            if (std::exchange(staged_job, task / panels) != task / panels)
                staged.fill(matrices.all[job.matrix], prepared, row_bytes, sorted + job.first, job.count);
            write_panel(job.matrix, task % panels, staged, sorted + job.first);
        });
    }

    APART void write_panel(Int number, Int panel, const Staged& staged, const Int* own_rows) const {
        Floats sums[MOST_STAGED_ROWS * PANEL_VECTORS], up_sums[MOST_STAGED_ROWS * PANEL_VECTORS];
        const Int outputs = matrices.all->outputs, left = outputs - panel * PANEL, count = staged.rows;
        float* first = output + panel * PANEL;
        for (Int r = 0; r < count; r++) fetch_to_write(first + own_rows[r] * outputs, WORD_ROW);
        sum(matrices.all[number], panel, staged, sums);
        if (ups) {
            sum(ups[number], panel, staged, up_sums);
            const Activation activate = activation;
            for (Int n = 0; n < count * PANEL_VECTORS; n++) sums[n] = activate(sums[n]) * up_sums[n];
        }
        for (Int r = 0; r < count; r++)
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
                store(first + own_rows[r] * outputs + v * LANES, sums[r * PANEL_VECTORS + v], left - v * LANES);
    }

    // sums is [rows, PANEL].
    static INLINE void sum(const Matrix& matrix, Int panel, const Staged& staged, Floats* sums) {
        clear(sums, staged.rows * PANEL_VECTORS);
        kernel_for(matrix)(matrix, matrix.panel(panel), staged, sums);
        for (Int v = 0, first = panel * PANEL; v < PANEL_VECTORS && matrix.bias; v++, first += LANES) {
            Floats bias = load(matrix.bias + first, matrix.outputs - first);
            for (Int r = 0; r < staged.rows; r++) sums[r * PANEL_VECTORS + v] += bias;
        }
    }

    using Kernel = void (*)(const Matrix&, const char* panel, const Staged&, Floats* sums);

    static Kernel kernel_for(const Matrix& matrix) {
#if defined(__AVX512BF16__)
        if (matrix.starts) return CompactPanel::multiply;
        if (matrix.form == HALVES && matrix.codec == FLOAT8) return multiply_dequantized<ToHalves<FLOAT8>>;
        if (matrix.form == HALVES && matrix.codec == TABLE4) return multiply_dequantized<ToHalves<TABLE4>>;
        if (matrix.form == HALVES) return multiply_dense<Plain<InHalves>>;
#endif
#if defined(__AVX2__)
        if (matrix.form == BLOCKS && matrix.codec == INT4) return IntegerPanel<INT4>::multiply;
        if (matrix.form == BLOCKS) return matrix.has_zeros || matrix.zero ? IntegerPanel<INT8, true>::multiply : IntegerPanel<INT8>::multiply;
#endif
        switch (matrix.codec) {
            case FLOAT32: return multiply_dense<Plain<InFloats>>;
            case BFLOAT16: return multiply_dense<Widened>;
            case INT8: return multiply_dequantized<ToFloats<INT8>>;
            case FLOAT8: return multiply_dequantized<ToFloats<FLOAT8>>;
            case INT4: return multiply_dequantized<ToFloats<INT4>>;
            default: return multiply_dequantized<ToFloats<TABLE4>>;
        }
    }
};
