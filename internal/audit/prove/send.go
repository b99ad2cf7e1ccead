package prove

import (
	"bytes"
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"pglockorder/internal/audit/scratch"
	"pglockorder/internal/audit/tape"
	"pglockorder/internal/sql/rewrite"
)

// firstUserOID is the least OID of a type that is not PostgreSQL's own. A copy may have given such a type another OID.
const firstUserOID = 16384

var errOutside = errors.New("the statement reaches outside the database")

// spell returns a statement with its parameters written in. It has the server turn binary values into text.
func spell(ctx context.Context, conn *pgconn.PgConn, types *pgtype.Map, sent tape.Sent) (tape.Sent, error) {
	if len(sent.Parameters) == 0 {
		return sent, nil
	}
	values, err := parameterTexts(ctx, conn, sent)
	if err != nil {
		return sent, err
	}
	spelled := make([]string, len(values))
	for i, cell := range sent.Parameters {
		spelled[i] = "NULL"
		if !cell.Null {
			spelled[i] = rewrite.Quote(string(values[i]))
		}
		if declared, isKnown := types.TypeForOID(cell.Type); isKnown && declared.Name != "unknown" {
			spelled[i] += "::" + declared.Name
		}
	}
	sent.SQL = rewrite.WithParameters(sent.SQL, spelled)
	sent.Parameters = nil
	return sent, nil
}

func parameterTexts(ctx context.Context, conn *pgconn.PgConn, sent tape.Sent) (values [][]byte, err error) {
	var oids []uint32
	var formats []int16
	var columns []string
	for i, cell := range sent.Parameters {
		values = append(values, append([]byte{}, cell.Data...))
		oids = append(oids, cell.Type)
		formats = append(formats, pgtype.TextFormatCode)
		columns = append(columns, "$"+strconv.Itoa(i+1))
		if cell.Type >= firstUserOID {
			oids[i] = 0
		}
		if cell.Binary {
			formats[i] = pgtype.BinaryFormatCode
		}
		if cell.Null {
			values[i] = nil
		}
	}
	if !slices.Contains(formats, pgtype.BinaryFormatCode) {
		return values, nil
	}
	if slices.Contains(oids, 0) {
		described, err := conn.Prepare(ctx, "", sent.SQL, oids)
		if err != nil {
			return nil, err
		}
		oids = described.ParamOIDs
	}
	result := conn.ExecParams(ctx, "SELECT "+strings.Join(columns, ", "), values, oids, formats, nil).Read()
	if result.Err != nil {
		return nil, result.Err
	}
	return result.Rows[0], nil
}

// send runs a statement that has its values written in. Nothing is replayed by any other way.
func send(ctx context.Context, conn *pgconn.PgConn, sent tape.Sent) (*pgconn.Result, error) {
	if scratch.ReachesOutside(sent.SQL) {
		return nil, errOutside
	}
	if strings.Contains(strings.ToLower(sent.SQL), "stdin") && rewrite.Mentions(sent.SQL, "from stdin") {
		tag, err := conn.CopyFrom(ctx, bytes.NewReader(sent.CopyData), sent.SQL)
		return &pgconn.Result{CommandTag: tag}, err
	}
	// The extended protocol takes one statement only, so none can hide behind another in a dialect that was misread.
	result := conn.ExecParams(ctx, sent.SQL, nil, nil, nil, nil).Read()
	return result, result.Err
}

// applySettings resets a session, and makes it like a recorded one. It returns the settings that the server has accepted.
func applySettings(ctx context.Context, conn *pgconn.PgConn, settings []string) (accepted []string) {
	// Unlike DISCARD ALL, this keeps the plans of foreign keys' checks, which take longer to make than a trial does.
	_ = conn.Exec(ctx, "RESET ROLE; RESET ALL; DEALLOCATE ALL; "+unlockAll).Close()
	// Only a superuser may change this. Without it, each deadlock takes a second to find.
	_ = conn.Exec(ctx, "SET deadlock_timeout = '5ms'").Close()
	for _, sql := range settings {
		if _, err := send(ctx, conn, tape.Sent{SQL: sql}); err == nil {
			accepted = append(accepted, sql)
		}
	}
	return accepted
}

// learn compares the keys that a statement has returned with those that it returned to the suite.
func (r renames) learn(s *schema, sent tape.Sent, result *pgconn.Result) {
	if len(sent.Returned) == 0 {
		return
	}
	isInsert := rewrite.Mentions(sent.SQL, "insert")
	isMadeUp := rewrite.Mentions(sent.SQL, "nextval") || rewrite.Mentions(sent.SQL, "currval") || rewrite.Mentions(sent.SQL, "lastval")
	for n, row := range sent.Returned[:min(len(sent.Returned), len(result.Rows))] {
		for i, field := range result.FieldDescriptions[:min(len(row), len(result.FieldDescriptions))] {
			isInteger := field.DataTypeOID == pgtype.Int4OID || field.DataTypeOID == pgtype.Int8OID
			isKey := isInteger && (isMadeUp || isInsert && strings.HasSuffix(field.Name, "id")) || field.DataTypeOID == pgtype.UUIDOID
			if recorded := keyText(row[i], field.DataTypeOID); isKey && recorded != "" && result.Rows[n][i] != nil {
				d := anyKey
				if isInsert {
					d = s.domainOf(rewrite.FirstTable(sent.SQL), field.Name)
				}
				r.add(d, recorded, string(result.Rows[n][i]))
			}
		}
	}
}

// keyText spells a recorded integer or UUID. It is empty if the value is neither.
func keyText(cell tape.Cell, oid uint32) string {
	if !cell.Binary {
		return string(cell.Data)
	}
	codecs := map[uint32]pgtype.Codec{pgtype.Int4OID: pgtype.Int4Codec{}, pgtype.Int8OID: pgtype.Int8Codec{}, pgtype.UUIDOID: pgtype.UUIDCodec{}}
	var value driver.Value
	if codec := codecs[oid]; codec != nil {
		value, _ = codec.DecodeDatabaseSQLValue(nil, oid, pgtype.BinaryFormatCode, cell.Data)
	}
	if value == nil {
		return ""
	}
	return fmt.Sprint(value)
}

// sqlState returns the SQLSTATE of an error, or "" if it is not the server's.
func sqlState(err error) string {
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok {
		return refusal.Code
	}
	return ""
}
