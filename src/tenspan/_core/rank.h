/* The most axes that a tensor may have, as in NumPy. */
#pragma once

enum { MAX_RANK = 64 };
