// Compiled once for each instruction set, with PATH_SYMBOL as the name of the result.
#include "blocks.h"
#include "cache.h"
#include "chains.h"
#include "channels.h"
#include "direct.h"
#include "epilogue.h"
#include "fourier.h"
#include "gates.h"
#include "groups.h"
#include "heads.h"
#include "rows.h"
#include "tiles.h"
#include "winograd.h"

namespace modelport {

extern const Path PATH_SYMBOL;
const Path PATH_SYMBOL{kLanes,        kTileRows,     kTilePanels,     prepare,       multiply,     apply_epilogue,
                       pack_head,     attend,        transform,       normalise,     round_rows,   round_band,
                       convolve,      run_chain,     sweep,           resample,      sum_columns,  apply_gates,
                       spread_square, gather_square, multiply_groups, attend_cached, attend_paged, rotate,
                       narrow_row,    widen_row};

}  // namespace modelport
