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

void ts_convert(ts_view *dst, ts_view *src, bool saturate) {
    conversion self = {{apply_cast, 2}, ts_simd()->cast, dst->type, src->type, saturate};
    if (dst->type == src->type && !saturate) self.mapping = (ts_mapping){NULL, 1};
    ts_map(dst, src, &self.mapping);
}
