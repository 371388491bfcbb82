#pragma once

#include <cstdio>
#include <cstdlib>

#define CHECK(truth)                                                                                         \
    ((truth) ? (void)0 : (fprintf(stderr, "%s:%d: not %s\n", __FILE__, __LINE__, #truth), _Exit(1)))
#define OK(call) CHECK((call) == ZE_RESULT_SUCCESS)
