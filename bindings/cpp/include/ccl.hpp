// The shorter name of <oneapi/ccl.hpp>.
#pragma once

#include "oneapi/ccl.hpp"
