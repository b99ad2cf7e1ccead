package plpgsql

import (
	"fmt"
	"strings"
	"testing"
)

// outline spells statements on one line, each after the number of its own.
func outline(list []BodyStatement) string {
	var parts []string
	for _, s := range list {
		part := map[StatementKind]string{Computed: "computed", Return: "return", Raise: "raise", Exit: "exit", Commit: "commit"}[s.Kind] + strings.TrimSpace(s.SQL)
		for _, arm := range s.Arms {
			part += fmt.Sprintf("if(%s){%s}", strings.TrimSpace(arm.Condition), outline(arm.Body))
		}
		if s.Kind == Loop || s.Kind == Block {
			part += "{" + outline(s.Body) + "}"
		}
		for _, handler := range s.Handlers {
			part += "catch{" + outline(handler.Body) + "}"
		}
		parts = append(parts, fmt.Sprintf("%d:%s", s.Line, strings.Join(strings.Fields(part), " ")))
	}
	return strings.Join(parts, "; ")
}

var bodies = []struct{ source, has string }{
	{"BEGIN\nUPDATE a SET n = 1;\n-- a comment; END\nDELETE FROM b;\nEND", "2:UPDATE a SET n = 1; 4:DELETE FROM b"},
	{"begin perform f(';'); end", "SELECT f(';')"},
	{"BEGIN IF x THEN DELETE FROM a; ELSIF y THEN DELETE FROM b; END IF; END", "if(x){1:DELETE FROM a}if(y){1:DELETE FROM b}if(){}"},
	{"BEGIN IF (CASE WHEN x THEN y END) THEN DELETE FROM a; END IF; END", "if((CASE WHEN x THEN y END)){1:DELETE FROM a}"},
	{"DECLARE r record; BEGIN SELECT id INTO STRICT r FROM a FOR UPDATE; END", "SELECT id FROM a FOR UPDATE"},
	{"BEGIN INSERT INTO a VALUES (1) RETURNING id INTO x; END", "INSERT INTO a VALUES (1) RETURNING id"},
	{"BEGIN FOR r IN SELECT id FROM a LOOP DELETE FROM b; END LOOP; END", "{1:DELETE FROM b}"},
	{"BEGIN DELETE FROM a; EXCEPTION WHEN others THEN DELETE FROM b; END", "{1:DELETE FROM a}catch{1:DELETE FROM b}"},
	{"BEGIN RAISE NOTICE 'a'; RAISE 'b %', f(); END", "{1:SELECT f(); 1:raise}"},
	{"BEGIN EXECUTE 'DELETE FROM a WHERE id = $1' USING 7; END", "DELETE FROM a WHERE id = $1"},
	{"BEGIN EXECUTE 'DELETE FROM ' || name; END", "computed"},
	{"<<outer>> BEGIN RETURN QUERY UPDATE a SET n = 1 RETURNING *; END outer;", "UPDATE a SET n = 1 RETURNING *"},
}

func TestOutlines(t *testing.T) {
	for _, c := range bodies {
		body, err := Parse(c.source)
		if err != nil {
			t.Errorf("%s: %v", c.source, err)
		} else if got := outline(body.Statements); !strings.Contains(got, c.has) {
			t.Errorf("%s\n got %s\nwant %s in it", c.source, got, c.has)
		}
	}
}

func TestBodiesPastALimitAreRefused(t *testing.T) {
	for _, source := range []string{
		strings.Repeat("BEGIN ", 10_000) + strings.Repeat("END; ", 10_000),
		"BEGIN " + strings.Repeat("IF x THEN ", 1000) + strings.Repeat("END IF; ", 1000) + "END",
		"BEGIN " + strings.Repeat("NULL; ", MaxSize) + "END",
	} {
		if _, err := Parse(source); err == nil {
			t.Errorf("%.40s was read", source)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, c := range bodies {
		f.Add(c.source)
	}
	f.Fuzz(func(t *testing.T, source string) {
		for _, parse := range []func(string) (*Body, error){Parse, ParseSQL} {
			body, err := parse(source)
			if err != nil {
				continue
			}
			for _, s := range body.Statements {
				if s.Line < 1 || s.Line > 1+strings.Count(source, "\n") {
					t.Errorf("%q has no line %d", source, s.Line)
				}
			}
		}
	})
}
