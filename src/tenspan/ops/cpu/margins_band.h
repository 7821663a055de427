/* The inner loop of margins.h, which includes it once for each width of vector.

   It defines SQUARE_VECTORS for LANES doubles. EACH_LANE(v) lists v[0], v[1] and so on. */

/* Adds the columns from `column` on, while whole vectors are left. Gives where it stopped. */
INLINE int64_t SQUARE_VECTORS(ts_tile tile, int64_t top, int height, int64_t column, bool masked,
                              row_sums *rows) {
    typedef double doubles __attribute__((vector_size(8 * LANES)));
    typedef int64_t masks __attribute__((vector_size(8 * LANES)));
    typedef float floats __attribute__((vector_size(4 * LANES)));
    typedef uint32_t words __attribute__((vector_size(4 * LANES)));
    typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
    doubles errors[BAND] = {0}, sizes[BAND] = {0}, actuals[BAND] = {0}, products[BAND] = {0};
    doubles worst[BAND] = {0};
    for (; column + LANES <= tile.width; column += LANES) {
        doubles column_errors, column_sizes;
        memcpy(&column_errors, tile.columns.errors + column, sizeof(doubles));
        memcpy(&column_sizes, tile.columns.sizes + column, sizeof(doubles));
#pragma GCC unroll 2
        for (int i = 0; i < height; i++) {
            const doubles a = LOAD_WIDENED(tile.actual, top + i, column);
            const doubles e = LOAD_WIDENED(tile.expected, top + i, column);
            doubles error = (a - e) * (a - e), size = e * e;
            if (masked) {
                const masks finite = (masks)(error < INFINITY);
                error = (doubles)(finite & (masks)error), size = (doubles)(finite & (masks)size);
            } else {
                actuals[i] += a * a, products[i] += a * e;
                doubles raised;
                for (int lane = 0; lane < LANES; lane++)
                    raised[lane] = larger(error[lane], worst[i][lane]);
                worst[i] = raised;
            }
            errors[i] += error, sizes[i] += size;
            column_errors += error, column_sizes += size;
        }
        memcpy(tile.columns.errors + column, &column_errors, sizeof(doubles));
        memcpy(tile.columns.sizes + column, &column_sizes, sizeof(doubles));
    }
#pragma GCC unroll 2
    for (int i = 0; i < height; i++) {
#pragma GCC unroll 8
        for (int lane = 0; lane < LANES; lane++) {
            rows[i].errors += errors[i][lane], rows[i].sizes += sizes[i][lane];
            rows[i].actuals += actuals[i][lane], rows[i].products += products[i][lane];
            rows[i].worst = larger(worst[i][lane], rows[i].worst);
        }
    }
    return column;
}

#undef SQUARE_VECTORS
#undef LANES
#undef EACH_LANE
