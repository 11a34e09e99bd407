/* A signal interrupts malloc in one thread, while the main thread does something that waits for
 * malloc. The handler then uses a socket. The argument names what the main thread does. */
#include "client.h"

#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <pty.h>
#include <signal.h>
#include <sys/wait.h>

static int sock;
static volatile sig_atomic_t is_in_handler, main_has_begun;

static void use_socket(int signal) {
    (void)signal;
    is_in_handler = true;
    while (!main_has_begun)
        usleep(1000);
    /* Time for the main thread to come to its wait. */
    usleep(200000);
    REQUIRE(shutdown(sock, SHUT_WR) == 0);
    REQUIRE(close(new_socket()) == 0);
}

static ssize_t raise_once(void *cookie, const char *bytes, size_t length) {
    (void)cookie, (void)bytes;
    if (!is_in_handler)
        raise(SIGUSR1);
    return length;
}

/* malloc_stats writes to stderr while it has the main thread's arena locked. */
static void *interrupt_malloc(void *unused) {
    FILE *original = stderr, *raising = fopencookie(NULL, "w", (cookie_io_functions_t){.write = raise_once});
    setbuf(raising, NULL);
    stderr = raising;
    malloc_stats();
    stderr = original;
    return unused;
}

static void hear_to_the_end(void) {
    hear(sock, "last");
    REQUIRE(recv(sock, &(char){0}, 1, 0) == 0);
}

/* Exactly one child must come of it, and be able to use the socket. */
static void check_child(pid_t child) {
    int status;
    if (child == 0) {
        hear_to_the_end();
        _exit(7);
    }
    REQUIRE(wait(&status) == child && WIFEXITED(status) && WEXITSTATUS(status) == 7);
    REQUIRE(wait(NULL) == -1 && errno == ECHILD);
}

/* The process that becomes a daemon is a child, and the first one awaits the daemon's word. */
static int start_child_for_daemon(void) {
    int ends[2];
    REQUIRE(pipe(ends) == 0);
    if (fork() == 0)
        return ends[1];
    close(ends[1]);
    char words[2];
    REQUIRE(read(ends[0], words, 2) == 1 && read(ends[0], words, 2) == 0);
    exit(0);
}

int main(int count, char **arguments) {
    REQUIRE(count == 2);
    const char *job = arguments[1];
    int master, to_first = strcmp(job, "daemon") ? -1 : start_child_for_daemon();
    bool moves_late = strcmp(job, "move") == 0;
    pthread_t thread;
    sock = connect_to_echo();
    if (!moves_late)
        say(move(sock), "last");
    signal(SIGUSR1, use_socket);
    REQUIRE(pthread_create(&thread, NULL, interrupt_malloc, NULL) == 0);
    while (!is_in_handler)
        usleep(1000);
    main_has_begun = true;
    if (moves_late) {
        /* The connection becomes busy, so the library starts its first threads. */
        while (send(sock, "x", 1, MSG_NOSIGNAL) == 1)
            hear(sock, "x");
        REQUIRE(errno == EPIPE);
    } else if (strcmp(job, "fork") == 0) {
        check_child(fork());
    } else if (strcmp(job, "forkpty") == 0) {
        check_child(forkpty(&master, NULL, NULL, NULL));
        REQUIRE(close(master) == 0 && open("/dev/null", O_RDONLY) == master);
    } else {
        char directory[2];
        REQUIRE(daemon(0, 0) == 0 && getsid(0) == getpid() && getcwd(directory, 2));
        REQUIRE(read(0, directory, 1) == 0 && lseek(2, 1, SEEK_SET) == 0);
        hear_to_the_end();
        _exit(write(to_first, "!", 1) != 1);
    }
    REQUIRE(pthread_join(thread, NULL) == 0);
}
