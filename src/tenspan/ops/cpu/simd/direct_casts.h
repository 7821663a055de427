/* Casts without saturation, in one pass, for the common pairs of types. */
#pragma once

#include "vectors.h"

enum { GROUP = 64 };

/* Takes at least GROUP elements. It may stop at unusual values, and gives how many it has cast. */
typedef int64_t direct_cast(char *restrict dst, const char *restrict src, int64_t n);

/* NULL if the pair has none. */
direct_cast *FOR_TARGET(ts_direct_cast)(ts_dtype to, ts_dtype from);
