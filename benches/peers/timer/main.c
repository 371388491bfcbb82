#include "timer.h"

extern const struct Interface timed_interface;

int main(int argc, char **argv) { return run_timer(argc, argv, &timed_interface); }
