#include "view.h"

#include "targets.h"

/* ---- Rearranging axes ---- */

static bool continues(const ts_view *view, int outer, int inner) {
    return view->strides[outer] == view->strides[inner] * view->shape[inner];
}

void ts_merge_axes(ts_view *a, ts_view *b) {
    int rank = 0;
    for (int axis = 0; axis < a->rank; axis++) {
        int64_t length = a->shape[axis];
        if (length == 1) continue;
        if (rank > 0 && continues(a, rank - 1, axis) && continues(b, rank - 1, axis))
            length *= a->shape[--rank];
        a->shape[rank] = b->shape[rank] = length;
        a->strides[rank] = a->strides[axis];
        b->strides[rank++] = b->strides[axis];
    }
    if (rank == 0) {
        a->shape[0] = b->shape[0] = a->strides[0] = b->strides[0] = 1;
        rank = 1;
    }
    a->rank = b->rank = rank;
}

static void reverse_axis(ts_view *view, int axis) {
    view->origin += (view->shape[axis] - 1) * view->strides[axis];
    view->strides[axis] = -view->strides[axis];
}

static void swap_with_previous(ts_view *view, int axis) {
    int64_t length = view->shape[axis], stride = view->strides[axis];
    view->shape[axis] = view->shape[axis - 1];
    view->strides[axis] = view->strides[axis - 1];
    view->shape[axis - 1] = length;
    view->strides[axis - 1] = stride;
}

void ts_follow_memory(ts_view *leader, ts_view *follower) {
    ts_merge_axes(leader, follower);
    for (int axis = 0; axis < leader->rank; axis++) {
        if (leader->strides[axis] < 0) {
            reverse_axis(leader, axis);
            reverse_axis(follower, axis);
        }
        for (int i = axis; i > 0 && leader->strides[i] > leader->strides[i - 1]; i--) {
            swap_with_previous(leader, i);
            swap_with_previous(follower, i);
        }
    }
}

/* ---- Finding pieces ---- */

int64_t ts_locate(const ts_view *view, int64_t flat, int64_t *index) {
    int64_t offset = view->origin;
    for (int axis = view->rank - 1; axis > 0; axis--) {
        index[axis] = flat % view->shape[axis];
        flat /= view->shape[axis];
        offset += index[axis] * view->strides[axis];
    }
    index[0] = flat;
    return offset + flat * view->strides[0];
}

static ts_panel tile_panel(const ts_view *view, const ts_piece *tile) {
    int64_t index[MAX_RANK], offset = ts_locate(view, tile->first, index);
    int64_t row_stride = ts_locate(view, tile->first + tile->row_step, index) - offset;
    return (ts_panel){view->data, offset, row_stride, view->strides[view->rank - 1]};
}

char *ts_dense_piece(const ts_view *view, const ts_piece *piece) {
    const int last = view->rank - 1;
    if (view->strides[last] != 1 || is_packed(view->type)) return NULL;
    int64_t index[MAX_RANK], offset = ts_locate(view, piece->first, index);
    bool dense = piece->rows == 1 ? index[last] + piece->columns <= view->shape[last]
                                  : tile_panel(view, piece).row_stride == piece->columns;
    return dense ? view->data + offset * size_of(view->type) : NULL;
}

/* ---- Moving pieces ---- */

enum {
    SMALL_PLANE = 64,
    CACHED_ELEMENTS = 2048,
    ALIASING_BYTES = 512, /* rows a multiple of this apart compete for a few places in the cache */
};

typedef enum { READ, WRITE, WRITE_UNCACHED } direction;

static void move_panel(ts_panel panel, ts_dtype type, char *buffer, int64_t rows, int64_t columns,
                       direction way) {
    if (panel.column_stride == 1 && panel.row_stride == columns) {
        columns *= rows;
        rows = 1;
    }
    ts_panel dense = {buffer, 0, columns, 1};
    if (is_packed(type) && way == READ)
        ts_unpack_panel((uint8_t *)buffer, panel, rows, columns);
    else if (is_packed(type))
        ts_pack_panel(panel, (uint8_t *)buffer, rows, columns);
    else if (way == READ)
        ts_simd()->copy_panel(dense, panel, rows, columns, size_of(type), false);
    else
        ts_simd()->copy_panel(panel, dense, rows, columns, size_of(type), way == WRITE_UNCACHED);
}

/* A panel for each of many small planes would be mostly overhead. So this moves whole planes from
   `index` on as one panel for each of their rows, and gives how many. */
static int64_t move_small_planes(const ts_view *view, const int64_t *index, int64_t offset,
                                 int64_t count, char *buffer, direction way) {
    const int last = view->rank - 1;
    if (last < 2 || index[last] || index[last - 1] || is_packed(view->type)) return 0;
    const int64_t height = view->shape[last - 1], width = view->shape[last],
                  area = height * width;
    if (area >= SMALL_PLANE) return 0;
    const int64_t planes =
        min64(min64(count, CACHED_ELEMENTS) / area, view->shape[last - 2] - index[last - 2]);
    if (planes <= height) return 0;
    for (int64_t row = 0; row < height; row++) {
        ts_panel strided = {view->data, offset + row * view->strides[last - 1],
                            view->strides[last - 2], view->strides[last]};
        ts_panel dense = {buffer, row * width, area, 1};
        ts_simd()->copy_panel(way == READ ? dense : strided, way == READ ? strided : dense, planes,
                              width, size_of(view->type), false);
    }
    return planes;
}

/* Moves a range of flat indices as panels of the last two axes: whole rows, or part of one. */
static void move_range(const ts_view *view, int64_t first, int64_t count, char *buffer,
                       direction way) {
    const int64_t *shape = view->shape, *strides = view->strides;
    const int last = view->rank - 1;
    int64_t index[MAX_RANK];
    ts_panel panel = {view->data, ts_locate(view, first, index), last > 0 ? strides[last - 1] : 0,
                      strides[last]};
    for (;;) {
        int64_t rows = 1, columns = min64(count, shape[last] - index[last]);
        const int64_t planes = move_small_planes(view, index, panel.offset, count, buffer, way);
        if (planes) {
            rows = planes * shape[last - 1];
        } else {
            if (last > 0 && columns == shape[last])
                rows = min64(count / columns, shape[last - 1] - index[last - 1]);
            move_panel(panel, view->type, buffer, rows, columns, way);
        }
        buffer += rows * columns * size_of(view->type);
        count -= rows * columns;
        if (count == 0) return;

        int axis = planes ? last - 2 : last - 1;
        const int64_t steps = planes ? planes : rows;
        panel.offset += steps * strides[axis] - index[last] * strides[last];
        index[last] = 0;
        index[axis] += steps;
        for (; index[axis] == shape[axis]; axis--) {
            panel.offset += strides[axis - 1] - shape[axis] * strides[axis];
            index[axis] = 0;
            index[axis - 1]++;
        }
    }
}

static void move_piece(const ts_view *view, const ts_piece *piece, char *buffer, direction way) {
    if (piece->rows == 1)
        move_range(view, piece->first, piece->columns, buffer, way);
    else
        move_panel(tile_panel(view, piece), view->type, buffer, piece->rows, piece->columns, way);
}

const char *ts_read_piece(const ts_view *view, const ts_piece *piece, char *buffer) {
    const char *dense = ts_dense_piece(view, piece);
    if (dense) return dense;
    move_piece(view, piece, buffer, READ);
    return buffer;
}

bool ts_copy_tile(const ts_view *dst, const ts_view *src, const ts_piece *piece) {
    const int64_t size = size_of(dst->type);
    if (piece->rows == 1 || size < 4) return false;
    const ts_panel to = tile_panel(dst, piece);
    if (to.row_stride * size % ALIASING_BYTES == 0) return false;
    ts_simd()->copy_panel(to, tile_panel(src, piece), piece->rows, piece->columns, size, false);
    return true;
}

void ts_write_piece(const ts_view *view, const ts_piece *piece, const char *elements,
                    bool uncached) {
    move_piece(view, piece, (char *)elements, uncached ? WRITE_UNCACHED : WRITE);
}
