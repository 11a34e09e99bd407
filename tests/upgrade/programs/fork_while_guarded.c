/* Forks while another thread uses a socket under the lock of guarded_library.c. */
#include "client.h"

#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>

void enter_library(void), leave_library(void);

static int sock;
static volatile sig_atomic_t has_entered;

static void *converse_in_library(void *unused) {
    enter_library();
    has_entered = true;
    /* Time for the fork to come to its wait. */
    usleep(200000);
    converse(sock, 1);
    leave_library();
    return unused;
}

int main(void) {
    int status;
    pthread_t thread;
    sock = move(connect_to_echo());
    REQUIRE(pthread_create(&thread, NULL, converse_in_library, NULL) == 0);
    while (!has_entered)
        usleep(1000);
    pid_t child = fork();
    if (child == 0) {
        converse(sock, 1);
        _exit(0);
    }
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
}
