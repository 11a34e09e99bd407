// Every way to wait for a socket, and to ask about its state.
#include "actor.h"
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/select.h>

int __poll_chk(struct pollfd *, nfds_t, int, size_t);
int __ppoll_chk(struct pollfd *, nfds_t, const struct timespec *, const sigset_t *, size_t);

#define VIA(name) is(command, "via", name)

// The epoll instances that last, as an event loop's do: by slot, edge and direction. 0 is none.
static int pollers[SLOTS][4];

void forget_pollers(int slot) {
  for (int i = 0; i < 4; i++) {
    if (pollers[slot][i]) close(pollers[slot][i]);
    pollers[slot][i] = 0;
  }
}

int highest_poller(void) {
  int highest = 0;
  for (int slot = 0; slot < SLOTS; slot++)
    for (int i = 0; i < 4; i++)
      if (pollers[slot][i] > highest) highest = pollers[slot][i];
  return highest;
}

static int new_poller(int fd, uint32_t events) {
  int poller = events & EPOLLET ? epoll_create(1) : epoll_create1(EPOLL_CLOEXEC);
  fcntl(poller, F_SETFD, FD_CLOEXEC);
  epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = events});
  return poller;
}

static int with_select(Command command, int events, struct timespec *timeout, sigset_t *mask) {
  int fd = descriptor(command), bits[] = {POLLIN, POLLOUT, POLLPRI}, ready = 0;
  fd_set sets[3] = {0};
  for (int i = 0; i < 3; i++)
    if (events & bits[i]) FD_SET(fd, &sets[i]);
  struct timeval interval = {0, timeout ? timeout->tv_nsec / 1000 : 0};
  int count = VIA("select") ? select(fd + 1, sets, sets + 1, sets + 2, timeout ? &interval : 0)
                            : pselect(fd + 1, sets, sets + 1, sets + 2, timeout, mask);
  for (int i = 0; i < 3; i++)
    if (FD_ISSET(fd, &sets[i])) ready |= bits[i];
  return count < 0 ? -1 : ready;
}

// By design, a set may be readable and then have no event, as often as messages arrive for another
// thread. One that stays so, without a quiet moment in between, is a finding.
static int with_polled_set(int poller, struct epoll_event *event, int milliseconds) {
  struct pollfd set = {poller, POLLIN, 0};
  for (int in_a_row = 0; in_a_row < 1000; in_a_row++) {
    int count = poll(&set, 1, 0);
    if (count == 0) {
      in_a_row = 0;
      count = poll(&set, 1, milliseconds);
    }
    if (count <= 0 || (count = epoll_wait(poller, event, 1, 0))) return count;
  }
  return 0;
}

static int await_once(Command command, int events, int milliseconds) {
  int fd = descriptor(command), count;
  struct timespec interval = {0, milliseconds * 1000000L}, *timeout = milliseconds < 0 ? 0 : &interval;
  sigset_t mask;
  sigemptyset(&mask);
  // The second is never ready.
  struct pollfd fds[] = {{fd, events, 0}, {channels.take, POLLPRI, 0}};
  struct epoll_event event = {.events = events | EPOLLONESHOT};
#define POLLED(call) ((call) < 0 ? -1 : fds[0].revents)
  if (VIA("poll")) return POLLED(poll(fds, 1, milliseconds));
  if (VIA("ppoll")) return POLLED(ppoll(fds, 2, timeout, &mask));
  if (VIA("poll_chk")) return POLLED(__poll_chk(fds, 2, milliseconds, sizeof fds));
  if (VIA("ppoll_chk")) return POLLED(__ppoll_chk(fds, 1, timeout, 0, sizeof fds));
  if (VIA("select") || VIA("pselect")) return with_select(command, events, timeout, &mask);
  if (VIA("level") || VIA("edge")) {
    int *poller = &pollers[number(command, "s")][2 * VIA("edge") + (events == POLLOUT)];
    if (!*poller) *poller = new_poller(fd, events | (VIA("edge") ? EPOLLET : 0));
    count = epoll_wait(*poller, &event, 1, milliseconds);
    return count > 0 ? (int)event.events : count;
  }
  int poller = new_poller(fd, VIA("oneshot") ? 0 : events);
  if (VIA("oneshot")) epoll_ctl(poller, EPOLL_CTL_MOD, fd, &event);
  if (VIA("nested")) {
    count = with_polled_set(poller, &event, milliseconds);
  } else if (VIA("epoll_pwait2")) {
    count = epoll_pwait2(poller, &event, 1, timeout, &mask);
  } else {
    count = epoll_pwait(poller, &event, 1, milliseconds, VIA("epoll_pwait") ? &mask : 0);
  }
  int saved = errno;
  close(poller);
  errno = saved;
  return count > 0 ? (int)event.events : count;
}

// Gives poll's bits, or -1.
int await(Command command, int events, int milliseconds) {
  int ready;
  // SIGCONT ends an epoll_wait too.
  do ready = await_once(command, events, milliseconds);
  while (ready < 0 && errno == EINTR && !interrupted);
  return ready;
}

// Sleeps, and says whether what must come soon may still come.
bool is_patient(Command command, int *tries) {
  usleep(2000);
  return ++*tries * 2 < number(command, "patience");
}

static const char *named(int bits) {
#define BIT(name) bits & POLL##name ? " " #name : ""
  return text("ready:%s%s%s%s%s%s%s", BIT(IN), BIT(OUT), BIT(PRI), BIT(RDHUP), BIT(HUP), BIT(ERR), BIT(NVAL));
}

const char *do_wait(Command command) {
  int events = is(command, "for", "in") ? POLLIN : is(command, "for", "out") ? POLLOUT : POLLRDHUP;
  if (number(command, "blocks")) report("started", "");
  int ready;
  // An end of the stream is seen in steps, so an error alone is waited out. And room to write may
  // be gone again between two calls, since it depends on which buffer is in use.
  int tries = 0;
  do ready = await(command, events, -1);
  while ((ready > 0 || (!ready && events == POLLOUT)) && !(ready & events) && is_patient(command, &tries));
  return ready < 0 ? failure() : named(ready & events);
}

// All the bits, once those in `must` have come.
const char *do_state(Command command) {
  int must = number(command, "must"), ready, tries = 0;
  do ready = await(command, POLLIN | POLLOUT | POLLPRI | POLLRDHUP, 0);
  while (ready >= 0 && (ready & must) != must && is_patient(command, &tries));
  if (ready < 0) return failure();
  return text("%s%s", (ready & must) == must ? "" : "unmet ", named(ready & ~number(command, "ignore")));
}

static const char *addresses(int fd) {
  struct sockaddr_in6 own = {0}, peer = {0};
  if (getsockname(fd, (struct sockaddr *)&own, &(socklen_t){sizeof own}) ||
      getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}))
    return failure();
  // The listener's port is below those that the kernel picks.
  int own_port = ntohs(own.sin6_port), peer_port = ntohs(peer.sin6_port);
  return text("family %d port %d", own.sin6_family, own_port < peer_port ? own_port : -peer_port);
}

const char *do_ask(Command command) {
  int fd = descriptor(command), value = 0, tries = 0, status;
  if (HOW("addresses")) return addresses(fd);
  if (HOW("flags")) return text("%o %d", fcntl(fd, F_GETFL), fcntl(fd, F_GETFD));
  if (HOW("error")) {
    getsockopt(fd, SOL_SOCKET, SO_ERROR, &value, &(socklen_t){sizeof value});
    errno = value;
    return failure();
  }
  do {
    struct tcp_info info;
    if (HOW("tcp_state")) {
      status = getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
      value = info.tcpi_state;
    } else {
      status = ioctl(fd, HOW("unread") ? FIONREAD : SIOCOUTQ, &value);
    }
    if (status) return failure();
  } while (value != number(command, "must") && is_patient(command, &tries));
  return text("%s%d", value == number(command, "must") ? "" : "unmet ", value);
}
