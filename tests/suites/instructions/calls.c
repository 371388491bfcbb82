/* Short calls whose instructions callgrind counts. One thread drives two ranks, so that no call has to wait. */
#include <oxccl.h>
#include <stdio.h>
#include <stdlib.h>

enum { REPEATS = 20 };

#define OK(call) \
    if ((call) != onecclSuccess) exit(1)

static onecclComm_t comms[2];
static float input[2] = {1, 2}, output[2], other[2];

static void all_reduce(void) { OK(onecclAllReduce(input, output, 2, onecclFloat, onecclSum, comms[0], NULL)); }
static void send(void) { OK(onecclSend(input, 2, onecclFloat, 1, comms[0], NULL)); }
static void recv(void) { OK(onecclRecv(output, 2, onecclFloat, 1, comms[0], NULL)); }
static void send_tagged(void) { OK(oxcclSendTagged(input, sizeof input, 1, 7, comms[0])); }
static void recv_tagged(void) { OK(oxcclRecvTagged(output, sizeof output, 1, 7, comms[0], NULL)); }

static void grouped_recv_and_send(void) {
    OK(onecclGroupStart());
    recv();
    send();
    OK(onecclGroupEnd());
}

/* callgrind counts only inside this function, and writes a file each time that it returns. */
__attribute__((noipa)) void counted(void (*call)(void)) { call(); }

#define COUNT(call) (puts(#call), counted(call))

int main(void) {
    OK(onecclCommInitAll(comms, 2, NULL));
    for (int repeat = 0; repeat < REPEATS; repeat++) {
        oxcclRequest_t request;
        OK(onecclGroupStart());
        OK(onecclAllReduce(input, other, 2, onecclFloat, onecclSum, comms[1], NULL));
        OK(oxcclGroupEndAsync(&request));
        COUNT(all_reduce);
        OK(oxcclRequestWait(request));

        for (int message = 0; message < 2; message++) OK(onecclSend(input, 2, onecclFloat, 0, comms[1], NULL));
        COUNT(send);
        COUNT(recv);
        COUNT(grouped_recv_and_send);
        for (int message = 0; message < 2; message++) OK(onecclRecv(other, 2, onecclFloat, 0, comms[1], NULL));

        OK(oxcclSendTagged(input, sizeof input, 0, 7, comms[1]));
        COUNT(send_tagged);
        COUNT(recv_tagged);
        OK(oxcclRecvTagged(other, sizeof other, 0, 7, comms[1], NULL));
    }
}
