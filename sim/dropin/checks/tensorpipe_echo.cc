// Two processes echo tensors over TensorPipe's ibv transport, which loads libibverbs with dlopen.
#include <sys/wait.h>
#include <tensorpipe/tensorpipe.h>
#include <unistd.h>

#include <future>
#include <iostream>

namespace tp = tensorpipe;
using Tensor = std::vector<uint32_t>;

static void require(bool condition, const std::string& what) {
    if (!condition) {
        std::cerr << what << '\n';
        _exit(3);
    }
}

// Starts an operation with a callback, and waits for that.
template <typename Result, typename Start>
static Result await(Start start) {
    auto promise = std::make_shared<std::promise<Result>>();
    start([promise](const tp::Error& error, auto... result) {
        if (error) require(false, error.what());
        promise->set_value(std::move(result)...);
    });
    return promise->get_future().get();
}

static void send(tp::Pipe& pipe, Tensor& tensor) {
    tp::Message message;
    message.tensors.push_back({tp::CpuBuffer{tensor.data()}, tensor.size() * 4, tp::Device{"cpu", 0}, ""});
    await<void>([&](auto done) { pipe.write(std::move(message), done); });
}

static Tensor receive(tp::Pipe& pipe) {
    auto descriptor = await<tp::Descriptor>([&](auto done) { pipe.readDescriptor(done); });
    Tensor tensor(descriptor.tensors.at(0).length / 4);
    tp::Allocation allocation;
    allocation.tensors.push_back({tp::CpuBuffer{tensor.data()}});
    await<void>([&](auto done) { pipe.read(std::move(allocation), done); });
    return tensor;
}

int main() {
    int urls[2], status;
    require(!pipe(urls), "no pipe");
    pid_t server = fork();
    alarm(30);
    tp::Context context;
    auto transport = tp::transport::ibv::create();
    require(transport->isViable(), "the ibv transport is not viable");
    context.registerTransport(0, "ibv", transport);
    context.registerChannel(0, "basic", tp::channel::basic::create());

    char url[256] = {0};
    std::shared_ptr<tp::Listener> listener;
    std::shared_ptr<tp::Pipe> pipe;
    if (!server) {
        listener = context.listen({"ibv://127.0.0.1"});
        listener->url("ibv").copy(url, sizeof url - 1);
        require(write(urls[1], url, sizeof url) > 0, "no client");
        pipe = await<decltype(pipe)>([&](auto done) { listener->accept(done); });
    } else {
        require(read(urls[0], url, sizeof url) > 0, "no server");
        pipe = context.connect(url);
    }
    for (uint32_t len = 1; len <= 4 << 20; len *= 4) {
        Tensor tensor(len);
        for (uint32_t at = 0; at < len; at++) tensor[at] = at * 2654435761u + len;
        if (server) send(*pipe, tensor);
        require(receive(*pipe) == tensor, "a tensor has changed");
        if (!server) send(*pipe, tensor);
    }
    // The server stays until the client has the last echo.
    require(server ? write(urls[1], url, 1) > 0 : read(urls[0], url, 1) > 0, "no farewell");
    context.join();
    require(!server || (wait(&status) > 0 && status == 0), "the server failed");
}
