// A library that reads the last input of a socket as its process ends.

#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

static int sock = -1, length;

__attribute__((destructor)) static void read_and_close(void) {
  char input[64];
  if (sock >= 0 && (recv(sock, input, length, MSG_WAITALL) != length || close(sock))) _exit(1);
}

void read_at_exit(int fd, int count) {
  sock = fd, length = count;
  at_quick_exit(read_and_close);
}
