// Runs each case, or those whose names contain the argument, in a process of its own.
#include <signal.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <string>

#include "cases.hpp"

namespace {

[[noreturn]] void run_here(const Case &test) {
    int sockets[2];
    rlimit no_core{};
    CHECK(setrlimit(RLIMIT_CORE, &no_core) == 0 && socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0);
    for (char *setting = strtok(strdup(test.settings), " "); setting; setting = strtok(nullptr, " "))
        putenv(setting);
    bool is_exporter = fork() == 0;
    alarm(60);
    close(sockets[!is_exporter]);
    exporter_socket = sockets[0];
    if (is_exporter) {
        be_exporter(sockets[1]);
    } else {
        Gpu gpu;
        test.body(gpu);
    }
    exit(0);
}

bool passes(const Case &test) {
    int errors[2], status;
    CHECK(pipe(errors) == 0);
    pid_t child = fork();
    if (child == 0) {
        dup2(errors[1], STDERR_FILENO);
        run_here(test);
    }
    close(errors[1]);
    std::string said;
    for (char letter; read(errors[0], &letter, 1) == 1;)
        said += letter;
    close(errors[0]);
    CHECK(waitpid(child, &status, 0) == child);
    std::string end = WIFEXITED(status) ? "exit " + std::to_string(WEXITSTATUS(status))
                                        : "signal " + std::to_string(WTERMSIG(status));
    bool is_aborted = WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT;
    if (is_aborted ? said.find(test.outcome) != said.npos : end == test.outcome)
        return true;
    fprintf(stderr, "%s: expected \"%s\", but it ended with %s\n%s", test.name, test.outcome, end.c_str(),
            said.c_str());
    return false;
}

} // namespace

int main(int count, char **arguments) {
    auto is_unwanted = [&](const Case &test) { return count > 1 && !strstr(test.name, arguments[1]); };
    cases.erase(std::remove_if(cases.begin(), cases.end(), is_unwanted), cases.end());
    size_t passed = 0;
    for (const Case &test : cases)
        passed += passes(test);
    printf("%zu of %zu cases passed\n", passed, cases.size());
    return cases.empty() || passed != cases.size();
}
