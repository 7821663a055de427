/* Raising each element to one power. */
#include <complex.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "map.h"
#include "view.h"

typedef struct {
    ts_mapping mapping;
    const ts_target *simd;
    ts_raise_simply *simply;
    ts_dtype type;
    double exponent;
    uint64_t whole_exponent; /* for integer tensors */
    const char *table;       /* the result for each bit pattern, if it has been worked out */
} power;

static void raise_complexes(double complex *x, int n, double exponent) {
    for (int i = 0; i < n; i++)
        x[i] = x[i] != 0 ? cpow(x[i], exponent) : exponent > 0 ? 0 : complex_of(NAN, NAN);
}

/* ---- Mappings ---- */

static void raise_simply(const ts_mapping *mapping, char *dst, const char *src, int64_t n) {
    const power *self = (const power *)mapping;
    self->simply(dst, src, self->type, n, self->exponent);
}

static void raise_words(const ts_mapping *mapping, char *dst, const char *src, int64_t n) {
    const power *self = (const power *)mapping;
    self->simd->raise_integers(dst, src, size_of(self->type), n, self->whole_exponent);
}

/* In a wider type of the same kind. */
static void raise_widened(const ts_mapping *mapping, char *dst, const char *src, int64_t n) {
    const power *self = (const power *)mapping;
    const ts_dtype type = self->type;
    const ts_dtype wide = is_integer(type) ? UINT8 : is_complex(type) ? COMPLEX128 : FLOAT64;
    _Alignas(64) union {
        char bytes[CHUNK];
        double reals[CHUNK + MAX_LANES];
        double complex complexes[CHUNK];
    } x;
    for (int64_t done = 0; done < n; done += CHUNK) {
        int count = min64(CHUNK, n - done);
        self->simd->cast(&x, wide, src + done * size_of(type), type, count, false);
        if (wide == UINT8)
            self->simd->raise_integers(x.bytes, x.bytes, 1, count, self->whole_exponent);
        else if (wide == FLOAT64)
            self->simd->raise(x.reals, type, count, self->exponent);
        else
            raise_complexes(x.complexes, count, self->exponent);
        self->simd->cast(dst + done * size_of(type), type, &x, wide, count, false);
    }
}

static void look_up(const ts_mapping *mapping, char *dst, const char *src, int64_t n) {
    const power *self = (const power *)mapping;
    const char *table = self->table;
    if (size_of(self->type) == 1) {
        for (int64_t i = 0; i < n; i++) dst[i] = table[(uint8_t)src[i]];
        return;
    }
    for (int64_t i = 0; i < n; i++) {
        uint16_t code;
        memcpy(&code, src + 2 * i, 2);
        memcpy(dst + 2 * i, table + 2 * code, 2);
    }
}

/* The result for every bit pattern of a type of 8 or 16 bits; NULL if memory ran out. */
static char *tabulate(const power *self) {
    const int64_t count = 1 << bits_of(self->type), size = size_of(self->type);
    char *table = malloc(2 * count * size);
    if (!table) return NULL;
    char *codes = table + count * size;
    for (int64_t i = 0; i < count; i++) {
        if (size == 1)
            ((uint8_t *)codes)[i] = i;
        else
            ((uint16_t *)codes)[i] = i;
    }
    ts_view dst = {table, 0, self->type, 1, {count}, {1}}, src = dst;
    src.data = codes;
    ts_map(&dst, &src, &self->mapping);
    return table;
}

static bool repays_a_table(const ts_view *view) {
    const int bits = bits_of(view->type);
    if (bits != 8 && bits != 16) return false;
    return element_count(view) >= 2 << bits;
}

static bool fill_with_ones(ts_view *dst) {
    ts_view ones = {&(char){1}, 0, UINT8, dst->rank};
    memcpy(ones.shape, dst->shape, dst->rank * sizeof *dst->shape);
    return ts_convert(dst, &ones, false, false);
}

static bool raise_all(ts_view *dst, ts_view *src, double exponent, uint64_t whole_exponent) {
    const ts_dtype type = dst->type;
    if (exponent == 0 && whole_exponent == 0) return fill_with_ones(dst);
    if (exponent == 1) return ts_convert(dst, src, false, false);
    const ts_target *simd = ts_simd();
    ts_raise_simply *simply = is_complex(type) ? simd->raise_complexes : simd->raise_simply;
    const ts_mapping widened = {raise_widened, is_complex(type) ? 128 : 16};
    power self = {widened, simd, simply, type, exponent, whole_exponent, NULL};
    char *table = NULL;
    if (is_integer(type) && type != BOOL && !is_packed(type)) {
        self.mapping = (ts_mapping){raise_words, 64 - __builtin_clzll(whole_exponent)};
    } else if (simply(NULL, NULL, type, 0, exponent)) {
        self.mapping = (ts_mapping){raise_simply, exponent == 2 ? 2 : 4};
    } else if (repays_a_table(dst) && (table = tabulate(&self))) {
        self.table = table;
        self.mapping = (ts_mapping){look_up, 4};
    }
    const bool done = ts_map(dst, src, &self.mapping);
    free(table);
    return done;
}

bool ts_float_power(ts_view *dst, ts_view *src, double exponent) {
    return raise_all(dst, src, exponent, 0);
}

bool ts_integer_power(ts_view *dst, ts_view *src, uint64_t exponent) {
    return raise_all(dst, src, 0, exponent);
}
