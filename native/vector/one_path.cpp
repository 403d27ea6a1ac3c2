// Compiled once for each instruction set, with PATH_SYMBOL as the name of the result.
#include "cache.h"
#include "channels.h"
#include "epilogue.h"
#include "fourier.h"
#include "groups.h"
#include "heads.h"
#include "rows.h"
#include "tiles.h"
#include "winograd.h"

namespace modelport {

extern const Path PATH_SYMBOL;
const Path PATH_SYMBOL{kLanes,          kTilePanels,   prepare, multiply,   apply_epilogue, pack_head,
                       attend,          transform,     pool,    filter,     spread_square,  gather_square,
                       multiply_groups, attend_cached, rotate,  narrow_row, widen_row};

}  // namespace modelport
