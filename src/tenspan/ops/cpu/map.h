/* Writing a function of each element of one tensor to the same place in another. */
#pragma once

#include "targets.h"

typedef struct ts_mapping ts_mapping;

/* Embedded as the first member of a struct that holds the function's parameters. */
struct ts_mapping {
    /* Maps n dense elements. NULL copies them. */
    void (*apply)(const ts_mapping *self, char *dst, const char *src, int64_t n);
    int cost; /* of an element, relative to copying it; it sizes tasks and rounds */
    bool uncached; /* write past the caches if the work is shared, however little is written */
};

/* False if it was interrupted. */
bool ts_map(ts_view *dst, ts_view *src, const ts_mapping *mapping);
