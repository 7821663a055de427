/* Copying and casting. A fill is either, from a source whose strides are all 0. */
#include "map.h"

typedef struct {
    ts_mapping mapping;
    ts_cast *cast;
    ts_dtype to, from;
    bool saturate;
} conversion;

static void apply_cast(const ts_mapping *mapping, char *dst, const char *src, int64_t n) {
    const conversion *self = (const conversion *)mapping;
    self->cast(dst, self->to, src, self->from, n, self->saturate);
}

static bool keeps_bits(ts_dtype to, ts_dtype from) {
    if (to == from) return true;
    return is_integer(to) && is_integer(from) && bits_of(to) == bits_of(from) && to != BOOL &&
           from != BOOL;
}

bool ts_convert(ts_view *dst, ts_view *src, bool saturate, bool uncached) {
    conversion self = {{apply_cast, 2}, ts_simd()->cast, dst->type, src->type, saturate};
    if (!saturate && keeps_bits(dst->type, src->type)) self.mapping = (ts_mapping){NULL, 1};
    self.mapping.uncached = uncached;
    return ts_map(dst, src, &self.mapping);
}
