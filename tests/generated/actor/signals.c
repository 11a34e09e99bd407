// Signal handlers that use sockets, or jump out of a call.
#include "actor.h"
#include <time.h>

__thread volatile sig_atomic_t interrupted, broken_pipes;
__thread sigjmp_buf out_of_call;

static __thread char tick_command[LINE];
static __thread volatile sig_atomic_t ticks_left, ticks_failed;

static void on_broken_pipe(int signal) {
  sysv_signal(signal, on_broken_pipe);
  broken_pipes = 1;
}

// The driver may repeat a signal, so the command is taken once.
static void on_driver_signal(int signal) {
  (void)signal;
  int saved = errno;
  char command[LINE];
  strcpy(command, shared->for_handler[self]);
  shared->for_handler[self][0] = 0;
  if (!strcmp(command, "jump")) {
    report("handled", "ok");
    siglongjmp(out_of_call, 1);
  }
  if (*command) report("handled", perform(command));
  interrupted = 1;
  errno = saved;
}

static void on_tick(int signal) {
  (void)signal;
  if (!ticks_left) return;
  int saved = errno;
  ticks_left--;
  ticks_failed |= strcmp(do_send(tick_command), "ok") || close(dup(descriptor(tick_command))) ||
                  close(socket(AF_INET, SOCK_STREAM, 0));
  errno = saved;
}

void install_handlers(void) {
  struct sigaction action = {.sa_handler = on_driver_signal, .sa_flags = SA_RESTART};
  sigaction(SIGUSR1, &action, 0);
  action.sa_flags = 0;
  sigaction(SIGUSR2, &action, 0);
  sysv_signal(SIGPIPE, on_broken_pipe);
  signal(SIGALRM, on_tick);
}

// A handler sends n bytes, one at a time, while the thread is in malloc or in a call on the socket.
const char *do_storm(Command command) {
  const char *via = strstr(command, " via=") ?: "";
  snprintf(tick_command, LINE, "send s=%ld n=1 how=send%s", number(command, "s"), via);
  ticks_left = number(command, "n");
  ticks_failed = 0;
  struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGALRM};
  event._sigev_un._tid = gettid();
  timer_t timer;
  if (timer_create(CLOCK_MONOTONIC, &event, &timer)) return failure();
  timer_settime(timer, 0, &(struct itimerspec){{0, 200000}, {0, 200000}}, 0);
  void *blocks[64] = {0};
  for (unsigned turn = 0; ticks_left; turn++) {
    free(blocks[turn * 7 % 64]);
    blocks[turn * 7 % 64] = malloc(16 + turn * 97 % 5000);
    if (HOW("poll")) poll(&(struct pollfd){descriptor(command), POLLOUT, 0}, 1, 0);
  }
  timer_delete(timer);
  for (int i = 0; i < 64; i++) free(blocks[i]);
  return ticks_failed ? "a call failed in the handler" : "ok";
}
