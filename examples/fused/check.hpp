// Inputs for AllReduceRmsNorm, and what the host expects of it. The sums are exact even in bf16.
#pragma once

#include <cmath>
#include <vector>

template <typename T> std::vector<T> inputs_of(int rank, int layer, int count) {
    std::vector<T> values(count);
    for (int i = 0; i < count; i++)
        values[i] = T(float((i + i / 61 + 3 * rank + layer) % 7 - 3));
    return values;
}

template <typename T> std::vector<T> weights_of(int hidden) {
    std::vector<T> values(hidden);
    for (int i = 0; i < hidden; i++)
        values[i] = T(1 + i % 4 * 0.25f);
    return values;
}

// Whether `output` is that of the last of `layers`, if the residual began as zeros.
template <typename T> bool is_right(const std::vector<T> &output, int ranks, int layers, int hidden, float epsilon) {
    const int count = output.size();
    const std::vector<T> weights = weights_of<T>(hidden);
    std::vector<double> residual(count), squares(count / hidden);
    for (int step = 0; step < ranks * layers; step++) {
        const std::vector<T> input = inputs_of<T>(step % ranks, step / ranks, count);
        for (int i = 0; i < count; i++)
            residual[i] += float(input[i]);
    }
    for (int i = 0; i < count; i++)
        squares[i / hidden] += residual[i] * residual[i];
    for (int i = 0; i < count; i++) {
        const double expected =
            residual[i] / std::sqrt(squares[i / hidden] / hidden + epsilon) * float(weights[i % hidden]);
        if (!(std::abs(float(output[i]) - expected) <= std::abs(expected) / 128))
            return false;
    }
    return true;
}
