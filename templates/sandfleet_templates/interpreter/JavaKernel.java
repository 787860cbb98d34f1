// Runs Java cells with JShell, in this JVM.
import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.*;
import java.lang.reflect.*;
import java.net.URLDecoder;
import java.util.*;
import jdk.jshell.*;

public class JavaKernel implements InvocationHandler {
    static final int ATOMIC = 4000; // a pipe never mixes a write of up to 4096 bytes with another's
    static final int LONGEST_ERROR = 512 * 1024;
    static final String[] END = {"end"};
    static final String[] IMPORTS = {"io", "math", "nio.file", "util", "util.function", "util.stream"};

    final OutputStream stdout = new FileOutputStream(FileDescriptor.out);
    final OutputStream stderr = new FileOutputStream(FileDescriptor.err);
    final JShell shell = JShell.builder().executionEngine("local").compilerOptions("-proc:none").build();
    final Map<String, String> environment = changeableEnvironment();
    Map<String, String> given = new HashMap<>();
    String mark;
    volatile boolean interrupted;

    JavaKernel() throws Exception {}

    public static void main(String[] arguments) throws Exception {
        new JavaKernel().serve();
        System.exit(0);
    }

    @SuppressWarnings("unchecked")
    static Map<String, String> changeableEnvironment() throws Exception {
        Field inner = System.getenv().getClass().getDeclaredField("m");
        inner.setAccessible(true);
        return (Map<String, String>) inner.get(System.getenv());
    }

    // By reflection, as the compiler warns of any use of these classes.
    void handleInterrupts() throws Exception {
        Class<?> signal = Class.forName("sun.misc.Signal"), handler = Class.forName("sun.misc.SignalHandler");
        Object ours = Proxy.newProxyInstance(handler.getClassLoader(), new Class<?>[] {handler}, this);
        Object sigint = signal.getConstructor(String.class).newInstance("INT");
        signal.getMethod("handle", signal, handler).invoke(null, sigint, ours);
    }

    public Object invoke(Object proxy, Method method, Object[] arguments) {
        interrupted = true;
        shell.stop();
        return null;
    }

    void serve() throws Exception {
        environment.remove("SANDFLEET_KERNEL");
        handleInterrupts();
        for (String name : IMPORTS) shell.eval("import java.".concat(name).concat(".*;"));
        var requests = new BufferedReader(new FileReader("/proc/self/fd/7", UTF_8));
        for (String line; (line = requests.readLine()) != null; ) {
            String[] fields = line.split(",", -1);
            for (int at = 0; at < fields.length; at++) fields[at] = URLDecoder.decode(fields[at].replace("\\x", "%"), UTF_8);
            interrupted = false;
            if (mark == null) {
                mark = fields[0];
                send(stdout, "ready");
            }
            Map<String, String> hidden = enter(fields);
            String[] end;
            try {
                end = run(fields[2]);
            } catch (RuntimeException error) {
                end = failure(error.getClass().getName(), String.valueOf(error.getMessage()), "");
            }
            if (interrupted) end = failure("Interrupted", "the cell was interrupted", "");
            for (var each : hidden.entrySet()) setVariable(each.getKey(), each.getValue());
            send(stderr, END);
            send(stdout, end);
        }
    }

    // Only what has changed since the last cell is set. Returns what the cell's own variables hide.
    Map<String, String> enter(String[] fields) {
        Map<String, String> now = new HashMap<>(), own = new HashMap<>(), hidden = new HashMap<>();
        for (int at = 4; at < fields.length; at++) {
            String[] pair = fields[at].substring(1).split("=", 2);
            (fields[at].charAt(0) == 'e' ? now : own).put(pair[0], pair[1]);
        }
        for (String name : given.keySet()) if (!now.containsKey(name)) setVariable(name, null);
        for (String name : now.keySet()) if (!now.get(name).equals(given.get(name))) setVariable(name, now.get(name));
        given = now;
        for (String name : own.keySet()) {
            hidden.put(name, environment.get(name));
            setVariable(name, own.get(name));
        }
        return hidden;
    }

    void setVariable(String name, String value) {
        if (value == null) {
            environment.remove(name);
            System.clearProperty(name);
        } else {
            environment.put(name, value);
            System.setProperty(name, value);
        }
    }

    // Returns the message that ends the cell.
    String[] run(String code) throws IOException {
        String value = null;
        while (!code.isBlank() && !interrupted) {
            var next = shell.sourceCodeAnalysis().analyzeCompletion(code);
            if (next.completeness() == SourceCodeAnalysis.Completeness.EMPTY) break;
            boolean isWhole = next.completeness().isComplete();
            for (SnippetEvent event : shell.eval(isWhole ? next.source() : code)) {
                if (event.causeSnippet() != null) continue;
                if (event.exception() != null) return thrown(event.exception());
                Snippet snippet = event.snippet();
                if (event.status() == Snippet.Status.REJECTED) return rejected(snippet);
                boolean isExpression = snippet.kind() == Snippet.Kind.EXPRESSION
                    || snippet.subKind() == Snippet.SubKind.TEMP_VAR_EXPRESSION_SUBKIND;
                value = isExpression ? event.value() : null;
            }
            code = isWhole ? next.remaining() : "";
        }
        if (value != null && !value.equals("null")) send(stdout, "value", "text/plain", value);
        return END;
    }

    String[] rejected(Snippet snippet) {
        var problems = new StringJoiner("\n");
        for (Diag each : shell.diagnostics(snippet).toList()) problems.add(each.getMessage(Locale.ROOT));
        return failure("CompilationError", problems.toString(), snippet.source().strip().indent(4));
    }

    static String[] thrown(JShellException error) {
        var frames = new StringBuilder();
        for (Throwable each = error; each != null; each = each.getCause()) {
            if (each != error) frames.append(String.join("", "Caused by: ", nameOf(each), ": ", textOf(each), "\n"));
            for (StackTraceElement frame : each.getStackTrace()) frames.append("\tat ").append(frame).append('\n');
        }
        return failure(nameOf(error), textOf(error), frames.toString());
    }

    static String nameOf(Throwable error) {
        return error instanceof EvalException ours ? ours.getExceptionClassName() : "UnresolvedReference";
    }

    static String textOf(Throwable error) {
        String text = Objects.toString(error.getMessage(), "");
        return text.substring(0, Math.min(text.length(), LONGEST_ERROR));
    }

    static String[] failure(String name, String value, String details) {
        value = value.substring(0, Math.min(value.length(), LONGEST_ERROR));
        return new String[] {"end", name, value, String.join("", name, ": ", value, "\n", details)};
    }

    void send(OutputStream pipe, String... fields) throws IOException {
        System.out.flush();
        System.err.flush();
        var message = new StringBuilder("\2");
        for (String field : fields) {
            message.append(message.length() > 1 ? "\t\"" : "\"");
            for (char each : field.toCharArray()) {
                if (each >= ' ' && each <= '~' && each != '"' && each != '\\') message.append(each);
                else message.append('\\').append('u').append(HexFormat.of().toHexDigits(each));
            }
            message.append('"');
        }
        message.append('\3');
        for (int start = 0; start < message.length(); start += ATOMIC) {
            String piece = message.substring(start, Math.min(start + ATOMIC, message.length()));
            pipe.write(mark.concat(piece).concat("\n").getBytes(UTF_8));
        }
    }
}
