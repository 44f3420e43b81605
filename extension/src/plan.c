/* The query by which a statement names the commit that it sees.
 *
 * An extension cannot read the database by itself: a connection of its own would see another state than the statement,
 * and would keep the file open for good. So the statement brings it whatever the index folder lacks. That query takes
 * far longer to plan than a search takes, so while the file stays as it is, a short one only reads the token.
 * Both end in the token that the statement has read, so a wrong choice between them cannot give a wrong answer. */
#include <inttypes.h>
#include <string.h>

#include "calls.h"
#include "catch_up.h"

#define SPELLED(number) #number
#define IN_SQL(number) SPELLED(number)

/* In these, @ stands for the collection, # for the store's number, and ? for one more value. They run under the
 * caller's settings, so each order and collation is stated. */
static const char SHORT_QUERY[] =
    "SELECT '# ' || arg_max(token, change) AS hashdb_state FROM @.hashdb_commits WHERE change >= ?";

/* The commit to catch up from. A folder that is over 4,096 commits behind counts as missing.
 * It is written out for each use, since DuckDB 1.4 would run a CTE once for each row of a lateral join. DuckDB 2.0
 * would do the same with a scalar subquery that is not an aggregate. */
static const char BASE[] =
    "(SELECT hashdb_internal_base(#, ?, arg_max(token, change, 4096)::VARCHAR[], epoch_us(now())) AS base"
    " FROM @.hashdb_commits)";

/* The versions that a search sums over, if there is one that the base lacks. */
#define CHOSEN                                                                                      \
    "(SELECT v.modality COLLATE C AS modality, v.round, v.lift_round FROM @.hashdb_versions v, ? b" \
    " WINDOW newest AS (PARTITION BY v.modality COLLATE C ORDER BY v.round DESC)"                   \
    " QUALIFY row_number() OVER newest <= first_value(v.last_k) OVER newest AND max(v.round) OVER () > b.base.round)"

/* Of these layers a round saves only the outputs that it changed, as in versions.py. */
#define BY_CLASS "('prototypes', 'codewords')"

/* Its lists are those of catch_up.h. The limits only bound the memory that a refusal takes. */
// clang-format off
static const char LONG_QUERY[] =
    "SELECT hashdb_internal_load(#, c.token, c.change, (SELECT min(b.base.token) FROM ? b),"
    " (SELECT list(("
    "      regexp_extract(s.settings, '\"bits\": (\\d+)', 1)::BIGINT,"
    "      regexp_extract(s.settings, '\"detail_bits\": (\\d+)', 1)::BIGINT,"
    "      regexp_extract(s.settings, '\"keep_features\": (\\w+)', 1)::BOOLEAN"
    "  )) FROM @.hashdb_store s),"

    " (SELECT list((v.modality, v.round, v.lift_round, len(list_filter(k.rounds, lambda n: n <= v.round)),"
    "      l.root, l.unit, l.normalize, l.center) ORDER BY v.modality ASC, v.round ASC)"
    "  FROM " CHOSEN " v JOIN @.hashdb_lifts l ON l.round = v.lift_round AND l.modality = v.modality COLLATE C,"
    "      (SELECT coalesce(list(c.round), []) AS rounds FROM @.hashdb_classes c) k),"

    " (SELECT list((w.modality, w.round, w.layer, w.output, w.bias, w.weights)) FROM ("
    "  SELECT w.* FROM @.hashdb_weights w"
    "  WHERE w.layer NOT IN " BY_CLASS " AND w.round IN (SELECT unnest([v.round, v.lift_round]) FROM " CHOSEN " v)"
    "  UNION ALL SELECT w.* REPLACE (v.round AS round) FROM @.hashdb_weights w JOIN " CHOSEN " v"
    "      ON v.modality = w.modality COLLATE C AND w.round BETWEEN v.lift_round AND v.round"
    "  WHERE w.layer IN " BY_CLASS
    "  QUALIFY w.round = max(w.round) OVER (PARTITION BY v.modality, v.round, w.layer, w.output)) w),"

    " (SELECT list((e.arrival, TRY_CAST(e.id AS BIGINT), CASE WHEN typeof(e.id) = 'VARCHAR' THEN e.id::VARCHAR END,"
    "      e.code, e.labels) ORDER BY e.arrival ASC)"
    "  FROM (SELECT e.arrival, e.id, e.labels, list_value(*COLUMNS('^hashdb_word[0-7]$')) AS code"
    "      FROM @.hashdb_entries e, ? b WHERE e.arrival >= b.base.arrival"
    "      LIMIT " IN_SQL(MOST_VALUES) " // " IN_SQL(VALUES_A_ROW) " + 1) e),"

    " (SELECT list((c.label, c.class)) FROM @.hashdb_classes c),"

    " (SELECT list((v.arrival, v.modality, v.fingerprint, v.vector))"
    "  FROM (SELECT v.* FROM @.hashdb_vectors v, ? b WHERE v.arrival >= b.base.arrival"
    "      QUALIFY row_number() OVER () <= ("
    "          SELECT count(*) * greatest(" IN_SQL(FOLDER_ITEMS) ", " IN_SQL(MOST_VALUES) " // sum(m.width))"
    "          FROM @.hashdb_modalities m)) v),"

    " (SELECT list(d.arrival) FROM @.hashdb_deleted d, ? b WHERE d.change > b.base.change)"
    ") AS hashdb_state"
    " FROM (SELECT arg_max(token, change)::VARCHAR AS token, max(change) AS change FROM @.hashdb_commits) c";
// clang-format on

static const char *quoted(Pool *pool, const char *text, char quote) {
    char *start = NEW(pool, char, 2 * strlen(text) + 3), *end = start;
    for (*end++ = quote; *text; *end++ = *text++)
        if (*text == quote) *end++ = quote;
    *end = quote;
    return start;
}

static const char *filled(Pool *pool, const char *query, const Store *store, const char *more) {
    static const char marks[] = "@#?";
    const char *values[] = {
        formatted(pool, "%s.%s", quoted(pool, store->database, '"'), quoted(pool, store->schema, '"')),
        formatted(pool, "%" PRId64, store->number), more};
    size_t size = 1;
    for (const char *at = query, *mark; *at; at++)
        size += (mark = strchr(marks, *at)) ? strlen(values[mark - marks]) : 1;
    char *start = NEW(pool, char, size), *end = start;
    for (const char *at = query, *mark; *at; at++) {
        if ((mark = strchr(marks, *at)))
            end = stpcpy(end, values[mark - marks]);
        else
            *end++ = *at;
    }
    return start;
}

static const char *long_query(Pool *pool, Store *store) {
    const char *ticket_and_path = formatted(
        pool, "%" PRId64 ", (SELECT min(d.path) FROM duckdb_databases() d WHERE d.database_name = %s COLLATE C)",
        new_ticket(store), quoted(pool, store->database, '\''));
    return filled(pool, LONG_QUERY, store, filled(pool, BASE, store, ticket_and_path));
}

void plan_query(Call *call) {
    Pool *pool = &call->scratch;
    const char *database = string_at(pool, argument(call, 0), call->row);
    const char *schema = string_at(pool, argument(call, 1), call->row);
    Store *store = store_named(call->stores, database, schema, flag_at(argument(call, 2), call->row));
    hold(call, expected_snapshot(store, integer_at(argument(call, 3), call->row)));
    const char *query = call->snapshot
                            ? filled(pool, SHORT_QUERY, store, formatted(pool, "%" PRId64, call->snapshot->change))
                            : long_query(pool, store);
    duckdb_vector_assign_string_element(call->output, call->row, query);
}
