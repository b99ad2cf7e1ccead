package config

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"pglockorder/policy"
)

const maxFileSize = 4 << 20

// ReadFile reads a file that people write by hand, and refuses one that is too large to be that.
func ReadFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if len(data) > maxFileSize {
		return nil, fmt.Errorf("%s is larger than %d MiB", path, maxFileSize>>20)
	}
	return data, err
}

func (c *Config) readFile(path string) error {
	data, err := ReadFile(path)
	if err != nil {
		return &Error{"--config", err.Error()}
	}
	decoder := yaml.NewDecoder(bytes.NewReader(data))
	for read := false; ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return syntaxError(path, data, err)
		}
		root := node{Node: document.Content[0], file: path}
		if root.empty() {
			continue
		}
		if read {
			return root.errorf("a second YAML document starts here; remove the --- above it")
		}
		read = true
		if err := c.fields(filepath.Dir(path)).read(root); err != nil {
			return err
		}
	}
}

func syntaxError(path string, data []byte, err error) error {
	problem := strings.TrimPrefix(err.Error(), "yaml: ")
	if rest, ok := strings.CutPrefix(problem, "line "); ok {
		var line string
		line, problem, _ = strings.Cut(rest, ": ")
		path += ":" + line
	}
	// Text copied from a web page often has no-break spaces, which look like ordinary ones.
	if before, _, found := bytes.Cut(data, []byte("\u00a0")); found {
		problem += fmt.Sprintf("; line %d has a no-break space, so retype its spaces", 1+bytes.Count(before, []byte("\n")))
	}
	return &Error{path, problem + "; the file must be YAML in UTF-8, indented with spaces"}
}

// beside returns a reader for a path. A relative path is taken from dir, the config file's folder.
func beside(dir string, set setter) reader {
	return scalar(func(path string) error {
		if !filepath.IsAbs(path) {
			path = filepath.Join(dir, path)
		}
		return set(path)
	})
}

func (c *Config) fields(dir string) fields {
	f := c.base.fields()
	f["upstream"] = scalar(c.setUpstream)
	f["listen"] = scalar(c.setListen)
	f["mode"] = func(n node) error {
		c.modeInFile = true
		return scalar(c.base.setMode)(n)
	}
	f["admin"] = func(n node) error {
		c.adminAt = n.place() + ": admin"
		return scalar(c.setAdmin)(n)
	}
	f["admin_token_file"] = beside(dir, c.readToken)
	f["state"] = beside(dir, text(&c.State))
	f["baseline"] = beside(dir, text(&c.Baseline))
	f["forget_after"] = scalar(durationUpTo(maxForgetAfter, &c.ForgetAfter))
	f["driver"] = scalar(oneOf(&c.Driver, Auto, Epoll, Portable))
	f["order"] = c.readOrder
	f["values"] = scalar(oneOf(&c.Values, NoValues, KeyValues, AllValues))
	f["annotate"] = boolean(&c.Annotate)
	f["ignore"] = list(scalar(c.addIgnored))
	f["overrides"] = list(c.addOverride)
	f["tls"] = func(n node) error { return c.readTLS(n, dir) }
	f["login"] = scalar(oneOf(&c.Login, RelayLogin, PasswordLogin))
	f["allow_trust"] = boolean(&c.AllowTrust)
	f["peers"] = list(scalar(c.addPeer))
	f["limits"] = fields{
		"connections":      scalar(positive(&c.Limits.Connections)),
		"login_timeout":    scalar(duration(&c.Limits.LoginTimeout)),
		"shutdown_timeout": scalar(duration(&c.Limits.ShutdownTimeout)),
	}.read
	return f
}

func (l *layer) fields() fields {
	l.rules = map[policy.Rule]policy.Action{}
	rules := fields{}
	for _, rule := range policy.Rules() {
		rules[rule.String()] = scalar(func(value string) error {
			var action policy.Action
			if isOff(value) {
				value = policy.Off.String()
			}
			err := oneOf(&action, policy.Off, policy.Log, policy.Warn, policy.Reject)(value)
			l.rules[rule] = action
			return err
		})
	}
	return fields{
		"mode":  scalar(l.setMode),
		"rules": rules.read,
		"ddl": fields{
			"lock_timeout":      scalar(optionalDuration(&l.lockTimeout)),
			"statement_timeout": scalar(optionalDuration(&l.statementTimeout)),
			"retry_for":         scalar(optionalDuration(&l.retryFor)),
		}.read,
	}
}

func (c *Config) addOverride(n node) error {
	var o override
	f := o.fields()
	f["order"] = func(n node) error {
		o.order = new([]OrderEntry)
		return readOrder(n, o.order)
	}
	f["match"] = fields{
		"application": scalar(text(&o.match.Application)),
		"database":    scalar(text(&o.match.Database)),
		"role":        scalar(text(&o.match.Role)),
	}.read
	if err := f.read(n); err != nil {
		return err
	}
	if o.match == (ClientNames{}) {
		return n.errorf("this entry matches nothing; add match: {application: NAME}, or database or role")
	}
	if o.order != nil && o.match != (ClientNames{Database: o.match.Database}) {
		return n.errorf("all clients of a database must keep one order; match only by database here")
	}
	c.overrides = append(c.overrides, o)
	return nil
}

func (c *Config) addPeer(value string) error {
	if address(new(string))(value) != nil || strings.HasPrefix(value, ":") {
		return fmt.Errorf("%q is not a replica's admin address; write HOST:PORT, such as 10.0.0.2:9433", value)
	}
	c.Peers = append(c.Peers, value)
	return nil
}

func (c *Config) addIgnored(value string) error {
	fingerprint, err := strconv.ParseUint(value, 16, 64)
	if err != nil || len(value) != 16 {
		return fmt.Errorf("%q is not a fingerprint; copy the 16 hex digits from the log", value)
	}
	if c.Ignore == nil {
		c.Ignore = map[uint64]bool{}
	}
	c.Ignore[fingerprint] = true
	return nil
}

// ReadToken reads an admin token from its file.
func ReadToken(path string) (string, error) {
	data, err := ReadFile(path)
	if err != nil {
		return "", err
	}
	words := strings.Fields(strings.TrimPrefix(string(data), "\ufeff"))
	if len(words) != 1 || !isPrintable(words[0]) {
		return "", fmt.Errorf("%s must hold one token in plain ASCII; make one with: openssl rand -hex 32", path)
	}
	return words[0], nil
}

func isPrintable(s string) bool {
	return !strings.ContainsFunc(s, func(r rune) bool { return r < '!' || r > '~' })
}

func (c *Config) readToken(path string) (err error) {
	c.AdminToken, err = ReadToken(path)
	return err
}

func (c *Config) readTLS(n node, dir string) error {
	var cert, key string
	required := func(n node) error {
		c.TLS.Required = new(bool)
		return boolean(c.TLS.Required)(n)
	}
	err := fields{"cert": beside(dir, text(&cert)), "key": beside(dir, text(&key)), "required": required}.read(n)
	if err != nil || cert == "" && key == "" && !c.TLS.IsRequiredOfAll() {
		return err
	}
	if cert == "" || key == "" {
		return n.errorf("set both cert and key")
	}
	pair, err := tls.LoadX509KeyPair(cert, key)
	if err != nil {
		return n.errorf("%v; cert and key must be a matching pair of PEM files", err)
	}
	c.TLS.Certificate = &pair
	return nil
}
