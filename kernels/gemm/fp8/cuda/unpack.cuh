// The weights of a stage. FP8 codes need no unpacking: each word is a register of the A operand.
#pragma once

#include "common.cuh"

constexpr int CODE_UNITS = 8;  // A strip's codes for 128 columns, in units of 256 bytes.
constexpr float UNPACK_SCALE = 1;
