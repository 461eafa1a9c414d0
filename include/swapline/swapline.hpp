#pragma once

// All of swapline::swapline. The ZeRO-3 driver, in zero3.hpp, is a library of its own.
#include "swapline/activations.hpp"
#include "swapline/error.hpp"
#include "swapline/inspect.hpp"
#include "swapline/io.hpp"
#include "swapline/optimizer.hpp"
#include "swapline/reader.hpp"
#include "swapline/safetensors.hpp"
#include "swapline/store.hpp"
