// Preloaded into perftest and ibverbs-utils, which have no flag for the address that they listen on.
#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>

int bind(int socket, const struct sockaddr *address, socklen_t len) {
    struct sockaddr_in loopback;
    struct sockaddr_in6 mapped;
    if (address->sa_family == AF_INET) {
        loopback = *(const struct sockaddr_in *)address;
        loopback.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        address = (struct sockaddr *)&loopback;
    } else if (address->sa_family == AF_INET6) {
        mapped = *(const struct sockaddr_in6 *)address;
        mapped.sin6_addr = (struct in6_addr){.s6_addr = {[10] = 255, 255, 127, 0, 0, 1}};
        address = (struct sockaddr *)&mapped;
    }
    return syscall(SYS_bind, socket, address, len);
}
