# Writes the dlopen mode's forwarder for each function that a C header declares, or nothing if it declares
# none: awk -v guard=MACRO -f forwarders.awk HEADER

{ source = source $0 "\n" }

END {
    count = split(top_level(code(source)), statements, ";")
    for (i = 1; i <= count; i++) {
        statement = trim(statements[i])
        if (statement ~ /\)$/ && statement !~ /^typedef /) forwarders = forwarders forwarder(statement)
    }
    if (forwarders == "") exit
    print "/* Generated from the header that includes it. See loader.h. */"
    printf "#ifndef %s\n#define %s\n\n#include \"loader.h\"\n%s\n#endif\n", guard, guard, forwarders
}

function trim(text) {
    gsub(/^ +| +$/, "", text)
    return text
}

# On one line, without comments, directives and the linkage block.
function code(text) {
    gsub(/\/\*([^*]|\*+[^*\/])*\*+\/|\/\/[^\n]*/, " ", text)
    gsub(/\\\n/, " ", text)
    gsub(/#ifdef __cplusplus\n[^\n]*\n#endif/, "", text)
    gsub(/#[^\n]*/, "", text)
    gsub(/[ \t\n]+/, " ", text)
    return text
}

# A definition with braces becomes a statement that is no declaration of a function.
function top_level(text) {
    while (gsub(/[{][^{}]*[}]/, "@;", text)) continue
    return text
}

# "int a, void (*b)(int, int), char c[2]" gives "a, b, c".
function arguments(parameters,    list, count, i, names) {
    if (parameters == "void") return ""
    gsub(/\) *\([^()]*\)|\[[^]]*\]/, "", parameters)
    count = split(parameters, list, ",")
    for (i = 1; i <= count; i++) {
        if (!match(list[i], /[ *][A-Za-z_][A-Za-z0-9_]* *$/) || trim(list[i]) !~ /[ *]/) {
            print FILENAME ": cannot forward the parameter '" trim(list[i]) "': it needs a name" >"/dev/stderr"
            exit 1
        }
        names = names (i > 1 ? ", " : "") trim(substr(list[i], RSTART + 1))
    }
    return names
}

function forwarder(declaration,    type, name, parameters, report, failure, call) {
    match(declaration, /[A-Za-z0-9_]+\(/)
    type = substr(declaration, 1, RSTART - 1)
    name = substr(declaration, RSTART, RLENGTH - 1)
    parameters = substr(declaration, RSTART + RLENGTH)
    sub(/\)$/, "", parameters)

    report = "oxccl_dlopen_report_(result_, \"" name "\")"
    call = "OXCCL_DLOPEN_FUNCTION_(" name ", &cache_)(" arguments(parameters) ");"
    if (type == "onecclResult_t ") failure = "return " report ";"
    else if (type == "const char *") failure = "return oxccl_dlopen_reason_();"
    else if (type == "void ") failure = report ";"
    else failure = "return " report ", (" trim(type) ")0;"

    return "\nstatic inline " type "oxccl_dlopen_" name "(" parameters ") {\n" \
        "    static void *cache_;\n" \
        "    const onecclResult_t result_ = oxccl_dlopen_find_(&cache_, \"" name "\");\n" \
        "    if (result_ != onecclSuccess) " failure "\n" \
        "    " (type == "void " ? "else " : "return ") call "\n" \
        "}\n" \
        "#define " name " oxccl_dlopen_" name "\n"
}
