// The end of a tensor-parallel layer in one kernel: residual += the sum of all ranks' inputs, and
// output = RMSNorm(residual). At decoding sizes that saves a launch, and a trip through memory.
#pragma once

#include <oxccl/device.hpp>

template <typename T> struct AllReduceRmsNorm {
    // With a barrier for each block. Every launch has the same number of blocks, on every rank.
    onecclDevComm_t comm;
    // A row for each token; and two sets of a row for each token and each rank.
    onecclWindow_t input, inbox;
    // Zeros at first, one for each block. A graph cannot change a kernel's arguments, so the turns are counted here.
    unsigned *turns;
    T *residual, *output;
    const T *weight;
    // `hidden` is a multiple of 8.
    int tokens, hidden;
    float epsilon;

    struct alignas(8 * sizeof(T)) Pack {
        T lanes[8];
    };

    // `scale_of` takes a sum of squares from each thread, and gives 1 / sqrt(their total / hidden + epsilon).
    template <typename Scale>
    OXCCL_DEVICE void run(oxccl::device::Block block, int index, int blocks, Scale scale_of) const {
        using namespace oxccl::device;
        const int ranks = size(comm), own = rank(comm), packs = hidden / 8;
        const size_t row_bytes = hidden * sizeof(T);
        // A rank is at most one launch ahead, so with two sets no second barrier is needed.
        const unsigned turn = turns[index];
        const auto offset = [&](int token, int sender) {
            return ((2 * token + turn % 2) * ranks + sender) * row_bytes;
        };

        // Before the barrier, after which every load is one more delay.
        const Pack *inputs = peer_pointer<Pack>(comm, input, own, 0, tokens * packs);
        const Pack *arrivals = peer_pointer<Pack>(comm, inbox, own, 0, 2 * tokens * ranks * packs);

        for (int token = index; token < tokens; token += blocks)
            for (int step = 1; step < ranks; step++)
                put(block, comm, (own + step) % ranks, inbox, offset(token, own), input, token * row_bytes, row_bytes);
        if (!barrier(block, comm, index))
            return;
        if (block.thread_rank() == 0)
            turns[index] = turn + 1;

        for (int token = index; token < tokens; token += blocks) {
            const Pack *mine = inputs + token * packs, *theirs = arrivals + offset(token, 0) / sizeof(Pack);
            Pack *state = reinterpret_cast<Pack *>(residual) + token * packs;
            float squares = 0;
            for (int at = block.thread_rank(); at < packs; at += block.size()) {
                Pack pack = state[at];
                // In rank order, so that every rank gets the same bits.
                float totals[8] = {};
#pragma unroll 2
                for (int sender = 0; sender < ranks; sender++) {
                    const Pack part = (sender == own ? mine : theirs + sender * packs)[at];
                    for (int lane = 0; lane < 8; lane++)
                        totals[lane] += float(part.lanes[lane]);
                }
                for (int lane = 0; lane < 8; lane++) {
                    pack.lanes[lane] = T(totals[lane] + float(pack.lanes[lane]));
                    squares += float(pack.lanes[lane]) * float(pack.lanes[lane]);
                }
                state[at] = pack;
            }
            const float scale = scale_of(squares);
            for (int at = block.thread_rank(); at < packs; at += block.size()) {
                Pack pack = state[at];
                const Pack weights = reinterpret_cast<const Pack *>(weight)[at];
                for (int lane = 0; lane < 8; lane++)
                    pack.lanes[lane] = T(float(pack.lanes[lane]) * scale * float(weights.lanes[lane]));
                reinterpret_cast<Pack *>(output)[token * packs + at] = pack;
            }
        }
    }
};
