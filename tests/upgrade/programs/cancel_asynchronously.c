/* A thread whose cancellation is asynchronous is cancelled while it is busy with a moved connection.
   The argument says how it came to be so: the C library makes it so for the time of a blocking call,
   which a "handler" may interrupt or "jump" out of, or the thread has "asked" for it. */
#include "client.h"

#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <setjmp.h>
#include <signal.h>

static const char *way;
static sigjmp_buf after_sleep;
static sem_t is_ready;
static int sock;

static _Noreturn void wait_for_ever(void) {
    sem_post(&is_ready);
    for (;;) poll(&(struct pollfd){sock, POLLIN, 0}, 1, -1);
}

static void on_signal(int signal) {
    if (!strcmp(way, "jump")) siglongjmp(after_sleep, signal);
    wait_for_ever();
}

static void close_socket(void *unused) {
    (void)unused;
    close(sock);
}

static void *run(void *unused) {
    pthread_cleanup_push(close_socket, unused);
    if (!strcmp(way, "asked")) {
        pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
    } else if (sigsetjmp(after_sleep, true) == 0) {
        sleep(PATIENCE_SECONDS);
    }
    wait_for_ever();
    pthread_cleanup_pop(false);
}

int main(int count, char **arguments) {
    REQUIRE(count == 2);
    way = arguments[1];
    sock = move(connect_to_echo());
    sem_init(&is_ready, false, 0);
    signal(SIGUSR1, on_signal);
    pthread_t thread;
    REQUIRE(pthread_create(&thread, NULL, run, NULL) == 0);
    usleep(50000);
    if (strcmp(way, "asked")) pthread_kill(thread, SIGUSR1);
    sem_wait(&is_ready);
    usleep(20000);
    void *result;
    REQUIRE(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0);
    REQUIRE(result == PTHREAD_CANCELED);
    REQUIRE(send(sock, "?", 1, 0) == -1 && errno == EBADF);
}
