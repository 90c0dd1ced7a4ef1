// A small shop on the JDK's own HTTP server, with a thread pool that grows and shrinks.
// It trusts its input on purpose. It listens on the loopback interface, and wants the trial's password.

import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.nio.file.*;
import java.security.MessageDigest;
import java.util.concurrent.*;
import java.util.zip.CRC32;

public class Shop {
    static final Path HOME = Path.of(System.getProperty("shop.home"));
    static final Path RELEASE = Path.of(System.getProperty("shop.release"));
    static String password;

    public static void main(String[] arguments) throws IOException {
        password = Files.readString(RELEASE.resolve("conf/token"));
        var server = HttpServer.create(new InetSocketAddress("127.0.0.1", Integer.getInteger("shop.port")), 64);
        server.setExecutor(new ThreadPoolExecutor(1, 64, 1, TimeUnit.SECONDS, new SynchronousQueue<>()));
        server.createContext("/", Shop::handle);
        server.start();
        Files.writeString(HOME.resolve("run/java.pid"), "" + ProcessHandle.current().pid());
    }

    static void handle(HttpExchange exchange) throws IOException {
        int status = 200;
        byte[] body = {};
        String[] path = exchange.getRequestURI().getPath().split("/", 3);
        try {
            if (!password.equals(exchange.getRequestHeaders().getFirst("Token"))) status = 403;
            else body = answer(path[1], path[2], exchange.getRequestBody().readAllBytes());
        } catch (NoSuchFileException missing) {
            status = 404;
        } catch (Exception error) {
            status = 500;
        }
        var line = status + " " + exchange.getRequestURI() + "\n";
        Files.writeString(HOME.resolve("log/java.log"), line, StandardOpenOption.CREATE, StandardOpenOption.APPEND);
        exchange.sendResponseHeaders(status, body.length == 0 ? -1 : body.length);
        exchange.getResponseBody().write(body);
        exchange.close();
    }

    static byte[] answer(String action, String name, byte[] body) throws Exception {
        switch (action) {
            case "page": return Files.readAllBytes(RELEASE.resolve("templates/" + name + ".html"));
            case "file":
                if (Files.isDirectory(HOME.resolve(name))) name += "/index.html";
                return Files.readAllBytes(HOME.resolve(name));
            case "digest": return MessageDigest.getInstance(name).digest(body);
            case "report": return Report.of(body);
            case "remove": Files.delete(HOME.resolve(name)); return body;
            case "shell": return new ProcessBuilder("sh", "-c", new String(body)).start().getInputStream().readAllBytes();
            case "upload":
                Path draft = Files.write(Files.createTempFile(HOME.resolve("tmp"), "upload", ".part"), body);
                Files.createDirectories(HOME.resolve(name).getParent());
                Files.move(draft, HOME.resolve(name), StandardCopyOption.ATOMIC_MOVE);
                return new byte[0];
            case "stock":
                try (var peer = new Socket("127.0.0.1", Integer.parseInt(name))) {
                    peer.getOutputStream().write('?');
                    return peer.getInputStream().readAllBytes();
                }
            case "listen":
                try (var door = new ServerSocket()) {
                    door.bind(new InetSocketAddress("127.0.0.1", Integer.parseInt(name)));
                    return "open".getBytes();
                }
            default: throw new NoSuchFileException(action);
        }
    }
}

/** Seldom wanted, so the JVM loads it late or never. */
class Report {
    static byte[] of(byte[] body) {
        var sum = new CRC32();
        sum.update(body);
        return String.format("%08x", sum.getValue()).getBytes();
    }
}
