/* A library whose lock a fork takes, and which registers for that before the preload library loads. */
#include <pthread.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

void enter_library(void) { pthread_mutex_lock(&mutex); }

void leave_library(void) { pthread_mutex_unlock(&mutex); }

__attribute__((constructor)) static void on_load(void) {
    pthread_atfork(enter_library, leave_library, leave_library);
}
