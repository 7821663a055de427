/* Raising each element to one power. */
#include <complex.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "map.h"

typedef union {
    uint64_t integers[CHUNK];
    double reals[CHUNK];
    double complex complexes[CHUNK];
} wide_chunk;

typedef struct {
    ts_mapping mapping;
    ts_cast *cast;
    ts_dtype type;
    double exponent;
    uint64_t whole_exponent; /* for integer tensors */
    const char *table;       /* the result for each bit pattern, if it has been worked out */
} power;

/* ---- In the widest type of each kind ---- */

static void raise_integers(uint64_t *x, int n, uint64_t exponent) {
    uint64_t squares[CHUNK];
    for (int i = 0; i < n; i++) {
        squares[i] = x[i];
        if (!(exponent & 1)) x[i] = 1;
    }
    while (exponent >>= 1) {
        for (int i = 0; i < n; i++) squares[i] *= squares[i];
        if (exponent & 1)
            for (int i = 0; i < n; i++) x[i] *= squares[i];
    }
}

/* A shortcut must round only once, as pow does. `short_bases` have exact squares. */
static void raise_reals(double *x, int n, double exponent, bool short_bases) {
#define EACH(result) for (int i = 0; i < n; i++) x[i] = (result)
    if (exponent == 1) return;
    if (exponent == 0) EACH(1);
    else if (exponent == 2) EACH(x[i] * x[i]);
    else if (exponent == -1) EACH(1 / x[i]);
    else if (exponent == 0.5) EACH(x[i] == -INFINITY ? INFINITY : sqrt(x[i]) + 0.0); /* not -0 */
    else if (exponent == 3 && short_bases) EACH(x[i] * x[i] * x[i]);
    else if (exponent == 4 && short_bases) EACH((x[i] * x[i]) * (x[i] * x[i]));
    else if (exponent == -2 && short_bases) EACH(1 / (x[i] * x[i]));
    else EACH(pow(x[i], exponent));
}

/* As in NumPy, small whole exponents multiply, which keeps (1 + i)² exactly 2i. */
static double complex raise_complex(double complex base, double exponent) {
    if (exponent == 0) return 1;
    if (base == 0) return exponent > 0 ? 0 : CMPLX(NAN, NAN);
    if (fabs(exponent) >= 100 || exponent != (int)exponent) return cpow(base, exponent);
    int rest = abs((int)exponent);
    for (; !(rest & 1); rest >>= 1) base *= base;
    double complex result = base;
    while (rest >>= 1) {
        base *= base;
        if (rest & 1) result *= base;
    }
    return exponent < 0 ? 1 / result : result;
}

/* ---- In the tensor's type ---- */

static void compute(const ts_mapping *mapping, char *dst, const char *src, int64_t n) {
    const power *self = (const power *)mapping;
    const ts_dtype type = self->type;
    const ts_dtype wide = is_integer(type) ? UINT64 : is_complex(type) ? COMPLEX128 : FLOAT64;
    wide_chunk x;
    for (int64_t done = 0; done < n; done += CHUNK) {
        int count = min64(CHUNK, n - done);
        self->cast(&x, wide, src + done * size_of(type), type, count, false);
        if (wide == UINT64)
            raise_integers(x.integers, count, self->whole_exponent);
        else if (wide == FLOAT64)
            raise_reals(x.reals, count, self->exponent, type != FLOAT64);
        else
            for (int i = 0; i < count; i++)
                x.complexes[i] = raise_complex(x.complexes[i], self->exponent);
        self->cast(dst + done * size_of(type), type, &x, wide, count, false);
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
    int64_t count = 1;
    for (int axis = 0; axis < view->rank; axis++) count *= view->extents[axis];
    return count >= 4 << bits;
}

static void raise_all(ts_view *dst, ts_view *src, double exponent, uint64_t whole_exponent) {
    power self = {{compute, 8}, ts_simd()->cast, dst->type, exponent, whole_exponent, NULL};
    char *table = repays_a_table(dst) ? tabulate(&self) : NULL;
    if (table) {
        self.table = table;
        self.mapping = (ts_mapping){look_up, 4};
    }
    ts_map(dst, src, &self.mapping);
    free(table);
}

void ts_float_power(ts_view *dst, ts_view *src, double exponent) {
    raise_all(dst, src, exponent, 0);
}

void ts_integer_power(ts_view *dst, ts_view *src, uint64_t exponent) {
    raise_all(dst, src, 0, exponent);
}
