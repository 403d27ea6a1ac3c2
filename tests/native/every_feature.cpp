// Takes the place of native/cpu.cpp where the instructions are emulated.
#include "../../native/cpu.h"

modelport::Features modelport::read_features() { return {true, true, true, true, true, true, true}; }
