// The structure that the kernel `relay` takes by value, 1.5 KiB in all.
#pragma once

#define STEPS 381

struct Plan {
    unsigned rank, ranks, rounds, steps[STEPS];
};

#ifdef __cplusplus
inline Plan plan_of(unsigned rank, unsigned ranks, unsigned rounds) {
    Plan plan{rank, ranks, rounds, {}};
    for (unsigned &step : plan.steps)
        step = 1;
    return plan;
}
#endif
