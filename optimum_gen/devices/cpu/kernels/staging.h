// A thread's own copy of some rows of activations, in the order in which a product reads them: step by step, then row by row.
#pragma once
#include "step.h"
#include "team.h"

constexpr Int MOST_STAGED_ROWS = 128;  // their sums then take a third to a half of the L1 cache
constexpr Int NEAR_BYTES = 1 << 13;     // of activations, which can be fetched into it at once

struct Staged {
    char* inputs;
    int32_t* counts;  // of the blocks in each step, where rows are rounded to int8
    Int rows = 0;

    static Int bytes(Int rows, Int row_bytes) { return rows * row_bytes + row_bytes / sizeof(Block) * sizeof(int32_t); }

    Staged(Int rows, Int row_bytes, Scratch& scratch)
        : inputs(scratch.take<char>(rows * row_bytes)), counts(scratch.take<int32_t>(row_bytes / sizeof(Block))) {}

    void fill(const Matrix& matrix, const char* prepared, Int row_bytes, const Int* own_rows, Int count) {
        const char* from[MOST_STAGED_ROWS];
        for (Int r = 0; r < count; r++) from[r] = prepared + own_rows[r] * row_bytes;
        for (Int r = 0; r < count; r++) fetch(from[r], std::min(row_bytes, 2 * NEAR_BYTES / count));
        rows = count;
        if (matrix.form == BLOCKS) fill_blocks(from, matrix.padded_columns / BLOCK);
        else fill_steps(from, matrix.padded_columns * (matrix.form == HALVES ? sizeof(Half) : sizeof(float)) / STEP_BYTES);
    }

  private:
    void fill_steps(const char* const* from, Int steps) {
        constexpr Int TOGETHER = 8;  // rows that are read side by side, so that whole lines are written
        for (Int first = 0; first < rows; first += TOGETHER)
            for (Int step = 0, stop = std::min(first + TOGETHER, rows); step < steps; step++)
                for (Int r = first; r < stop; r++)
                    std::memcpy(inputs + (step * rows + r) * STEP_BYTES, from[r] + step * STEP_BYTES, STEP_BYTES);
    }

    // What rounding left over follows the rows' own blocks, so that the product has no branch for it.
    void fill_blocks(const char* const* from, Int steps) {
        Block* to = (Block*)inputs;
        for (Int step = 0; step < steps; to += counts[step++]) {
            int32_t with_outlier[MOST_STAGED_ROWS];
            Int outliers = 0;
            for (Int r = 0; r < rows; r++) {
                const Block* block = (const Block*)from[r] + step;
                __builtin_prefetch(block + 3);
                to[r] = *block, to[r].row = r;
                with_outlier[outliers] = r, outliers += block->next != 0;
            }
            for (Int n = 0; n < outliers; n++) {
                const Block* block = (const Block*)from[with_outlier[n]] + step;
                to[rows + n] = block[block->next], to[rows + n].row = with_outlier[n];
            }
            counts[step] = rows + outliers;
        }
    }
};
