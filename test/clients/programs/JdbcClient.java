import java.io.*;
import java.math.BigDecimal;
import java.net.URI;
import java.sql.*;
import java.time.OffsetDateTime;
import java.util.*;
import java.util.regex.*;
import java.util.stream.*;
import org.postgresql.PGConnection;
import org.postgresql.jdbc.AutoSave;
import org.postgresql.util.PSQLException;
import org.postgresql.util.ServerErrorMessage;

/** pgJDBC. Usage: JdbcClient.java URL, with an order on each line of input (see client_test.go). */
public class JdbcClient {
    static final String UPDATE = "UPDATE seats SET holder = ? WHERE id = ?";
    static final String ON_CONFLICT = " ON CONFLICT (id) DO UPDATE SET holder = excluded.holder";
    // The JDK has no JSON, and an order's text needs no escapes.
    static final Pattern ORDER = Pattern.compile("\\{\"way\":\"(.*)\",\"holder\":\"(.*)\",\"seats\":\\[(.*)]}");

    static Connection conn;

    public static void main(String[] args) throws Exception {
        URI url = URI.create(args[0]);
        String[] login = url.getUserInfo().split(":");
        conn = DriverManager.getConnection("jdbc:postgresql://" + url.getHost() + ":" + url.getPort() + url.getPath()
                + "?reWriteBatchedInserts=true&" + url.getQuery(), login[0], login[1]);
        conn.setAutoCommit(false);
        BufferedReader in = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = in.readLine()) != null; ) {
            Matcher order = ORDER.matcher(line);
            if (!order.matches()) throw new IllegalArgumentException(line);
            Integer[] seats = new Scanner(order.group(3)).useDelimiter(",").tokens().map(Integer::valueOf).toArray(Integer[]::new);
            String fields = "";
            try {
                run(order.group(1), order.group(2), seats);
                conn.commit();
            } catch (SQLException e) {
                conn.rollback();
                SQLException cause = e instanceof BatchUpdateException ? e.getNextException() : e;
                ServerErrorMessage m = ((PSQLException) cause).getServerErrorMessage();
                if (m == null) throw e;
                fields = field("code", e.getSQLState()) + field("message", m.getMessage()) + field("detail", m.getDetail())
                        + field("hint", m.getHint()) + field("constraint", m.getConstraint());
            }
            long pid = number("SELECT pg_backend_pid()");
            conn.commit();
            System.out.println("{" + fields + "\"pid\":" + pid + "}");
        }
    }

    static String field(String name, String value) {
        String escaped = Objects.toString(value, "").chars().mapToObj(c -> String.format("\\u%04x", c)).collect(Collectors.joining());
        return "\"" + name + "\":\"" + escaped + "\",";
    }

    static PreparedStatement bind(PreparedStatement statement, Object... values) throws SQLException {
        for (int i = 0; i < values.length; i++) statement.setObject(i + 1, values[i]);
        return statement;
    }

    static void update(String sql, Object... values) throws SQLException {
        try (PreparedStatement statement = conn.prepareStatement(sql)) {
            bind(statement, values).executeUpdate();
        }
    }

    static long number(String sql, Object... values) throws SQLException {
        try (PreparedStatement statement = conn.prepareStatement(sql); ResultSet rows = bind(statement, values).executeQuery()) {
            rows.next();
            return rows.getLong(1);
        }
    }

    static void run(String way, String holder, Integer[] seats) throws SQLException, IOException {
        conn.unwrap(PGConnection.class).setAutosave(way.equals("autosave") ? AutoSave.ALWAYS : AutoSave.NEVER);
        switch (way) {
            case "tour" -> tour();
            case "batch" -> batch(UPDATE, holder, seats);
            case "upsert" -> batch("INSERT INTO seats (holder, id) VALUES (?, ?)" + ON_CONFLICT, holder, seats);
            case "unnest" -> update("INSERT INTO seats (holder, id) SELECT ?, unnest(?)" + ON_CONFLICT, holder, conn.createArrayOf("int4", seats));
            default -> {
                for (int seat : seats) oneSeat(way, holder, seat);
            }
        }
    }

    static void batch(String sql, String holder, Integer[] seats) throws SQLException {
        try (PreparedStatement statement = conn.prepareStatement(sql)) {
            for (int seat : seats) bind(statement, holder, seat).addBatch();
            statement.executeBatch();
        }
    }

    static void oneSeat(String way, String holder, int seat) throws SQLException {
        switch (way) {
            case "prepared", "autosave" -> update(UPDATE, holder, seat);
            case "plain" -> {
                try (Statement statement = conn.createStatement()) {
                    statement.executeUpdate("UPDATE seats SET holder = " + statement.enquoteLiteral(holder) + " WHERE id = " + seat);
                }
            }
            case "nested" -> {
                Savepoint savepoint = conn.setSavepoint();
                update(UPDATE, holder, seat);
                conn.releaseSavepoint(savepoint);
            }
            case "typed" -> update("UPDATE tickets SET holder = ? WHERE id = ? AND show = ? AND starts = ? AND section = ? AND price = ?",
                    holder, (long) seat, UUID.fromString("6f1c2a9e-0b7d-4c55-9a31-5d2e8f40b7c3"),
                    OffsetDateTime.parse("2030-05-17T21:30+02:00"), "Gr\u00fcn", new BigDecimal("12.50"));
            default -> throw new IllegalArgumentException(way);
        }
    }

    static long join(String name) throws SQLException {
        try (PreparedStatement statement = conn.prepareStatement("INSERT INTO users (name, credit) VALUES (?, 100)", Statement.RETURN_GENERATED_KEYS)) {
            bind(statement, name).executeUpdate();
            ResultSet keys = statement.getGeneratedKeys();
            keys.next();
            return keys.getLong("id");
        }
    }

    static void tour() throws SQLException, IOException {
        long ann = join("ann");
        update("DELETE FROM users WHERE id = ?", join("bob"));
        conn.commit();
        long credit = number("SELECT credit FROM users WHERE id = ? FOR UPDATE", ann);
        update("UPDATE users SET credit = ? WHERE id = ?", credit - 30, ann);
        Savepoint choice = conn.setSavepoint();
        update(UPDATE, "ann", 15);
        conn.rollback(choice);
        update(UPDATE, "ann", 3);
        conn.commit();
        String notes = IntStream.range(0, 500).mapToObj(i -> ann + "\tnote " + i + "\n").collect(Collectors.joining());
        conn.unwrap(PGConnection.class).getCopyAPI().copyIn("COPY notes (user_id, body) FROM STDIN", new StringReader(notes));
    }
}
