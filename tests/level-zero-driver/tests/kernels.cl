kernel void add(global int *sums, global const int *terms, int extra) {
    sums[get_global_id(0)] += terms[get_global_id(0)] + extra;
}

#ifdef F64
kernel void halve(global double *values) { values[get_global_id(0)] /= 2; }
#endif
