// The end of a tensor-parallel layer in one kernel: residual += the sum of all ranks' inputs, and
// output = RMSNorm(residual). At decoding sizes that saves a launch, and a trip through memory.
#pragma once

#include <oxccl/device.hpp>

template <typename T> struct AllReduceRmsNorm {
    struct alignas(16) Pack {
        T lanes[16 / sizeof(T)];
    };

    static constexpr int LANES = 16 / sizeof(T);
    static constexpr size_t PACKET_BYTES = oxccl::device::PACKET_BYTES<Pack>;

    // Its ranks are on one host.
    onecclDevComm_t comm;
    // Of inbox_bytes(), and zeros at first.
    onecclWindow_t inbox;
    // Zeros at first, one for each token. A graph cannot change a kernel's arguments, so the turns are counted here.
    unsigned *turns;
    // A row for each token, except for the one row of weights.
    const T *input, *weight;
    T *residual, *output;
    // `hidden` is a multiple of LANES.
    int tokens, hidden;
    float epsilon;

    // Two rows of packets for each token and each rank. A rank is at most one turn ahead, so it needs no barrier.
    size_t inbox_bytes(int ranks) const { return 2 * tokens * ranks * (hidden / LANES) * PACKET_BYTES; }

    // The block takes the tokens from `first` on, in steps of `blocks`. `scale_of` takes a sum of squares from each
    // thread, and gives 1 / sqrt(their total / hidden + epsilon).
    template <typename Scale>
    OXCCL_DEVICE void run(oxccl::device::Block block, int first, int blocks, Scale scale_of) const {
        using namespace oxccl::device;
        const int ranks = size(comm), own = rank(comm), packs = hidden / LANES;
        for (int token = first; token < tokens; token += blocks) {
            const Pack *inputs = reinterpret_cast<const Pack *>(input) + token * packs;
            Pack *state = reinterpret_cast<Pack *>(residual) + token * packs;
            const unsigned turn = turns[token] + 1;
            const auto offset = [&](int sender, int at) {
                return (((2 * token + turn % 2) * ranks + sender) * packs + at) * PACKET_BYTES;
            };

            for (int at = block.thread_rank(); at < packs; at += block.size()) {
                const Pack pack = inputs[at];
                for (int peer = 0; peer < ranks; peer++)
                    if (peer != own)
                        put_packet(comm, peer, inbox, offset(own, at), pack, turn);
            }
            block.sync();

            float squares = 0;
            bool is_well = true;
            for (int at = block.thread_rank(); at < packs; at += block.size()) {
                Pack pack = state[at], mine = inputs[at];
                // In rank order, so that every rank gets the same bits.
                float totals[LANES] = {};
                for (int sender = 0; sender < ranks; sender++) {
                    Pack part = mine;
                    is_well = is_well && (sender == own || wait_packet(comm, sender, inbox, offset(sender, at), part, turn));
                    for (int lane = 0; lane < LANES; lane++)
                        totals[lane] += float(part.lanes[lane]);
                }
                for (int lane = 0; lane < LANES; lane++) {
                    pack.lanes[lane] = T(totals[lane] + float(pack.lanes[lane]));
                    squares += float(pack.lanes[lane]) * float(pack.lanes[lane]);
                }
                state[at] = pack;
            }
            if (!block.all(is_well))
                return;
            if (block.thread_rank() == 0)
                turns[token] = turn;

            const float scale = scale_of(squares);
            for (int at = block.thread_rank(); at < packs; at += block.size()) {
                Pack pack = state[at];
                const Pack weights = reinterpret_cast<const Pack *>(weight)[at];
                for (int lane = 0; lane < LANES; lane++)
                    pack.lanes[lane] = T(float(pack.lanes[lane]) * scale * float(weights.lanes[lane]));
                reinterpret_cast<Pack *>(output)[token * packs + at] = pack;
            }
        }
    }
};
