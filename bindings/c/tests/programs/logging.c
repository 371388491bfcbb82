/* The two functions that oneCCL exports but does not declare. The caller checks the log. */
#include "check.h"

void onecclDebugLog(int level, const char *place, int line, const char *format, ...);
const char *onecclGetLastErrorString(void);

int main(void) {
    onecclDebugInit();
    /* More arguments of each kind than there are registers. */
    onecclDebugLog(3, "here", 7, "%d %s %d %d %ld %g %g %g %g %g %g %g %g %g %s", 1, "two", 3, 4, 5L, .5, 1.5,
                   2.5, 3.5, 4.5, 5.5, 6.5, 7.5, 8.5, "%n");
    CHECK(*onecclGetLastErrorString() && onecclGetLastErrorString() == onecclGetLastError(NULL));
    onecclDebugLog(1, "here", 8, "hidden");
    setenv("CCL_LOG_LEVEL", "info", 1);
    onecclResetDebugInit();
    onecclDebugLog(1, "here", 9, "shown\n");
    onecclDebugLog(0, NULL, 10, NULL);
}
