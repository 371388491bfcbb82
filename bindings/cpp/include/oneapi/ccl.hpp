// oneCCL's C++ API, as oxccl implements it: C++11 headers over the C API. Link with -lccl.
#pragma once

#include "ccl/collectives.hpp"
#include "ccl/communicator.hpp"
#include "ccl/group.hpp"
#include "ccl/library.hpp"
#include "ccl/point_to_point.hpp"

#ifdef CCL_ENABLE_SYCL
#include "ccl/sycl.hpp"
#endif

// Programs written for oneCCL use these without including them.
#include <algorithm>
#include <cstring>
#include <iostream>
#include <limits>
#include <list>
#include <set>
#include <sstream>
#include <unordered_map>
