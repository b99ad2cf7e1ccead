package session

import (
	"fmt"
	"time"
	_ "time/tzdata" // containers often lack the zone files

	"github.com/maypok86/otter/v2"

	"pglockorder/wire"
)

// parameterStatus follows the settings that the server reports, and that change how SQL and values are read.
func (s *Session) parameterStatus(body []byte) {
	fields := wire.Read(body)
	name := string(fields.Text())
	value := string(fields.Text())
	switch name {
	case "application_name":
		s.tracker.Client.Application = value
		s.configure(s.config)
	case "search_path":
		// PostgreSQL 18 reports search_path. With further statements in flight, the report may be older than a SET that the
		// tracker has already applied, so it is ignored.
		if s.phase == following && s.queue.Len() <= 1 {
			s.tracker.CorrectPath(value)
		}
	case "session_authorization":
		s.tracker.Client.ChangedRole = s.tracker.Client.ChangedRole || s.phase == following && value != s.tracker.Client.Role
	case "server_version":
		_, _ = fmt.Sscanf(value, "%d", &s.serverVersion) // an unparsable version stays 0, and so counts as old
	case "TimeZone":
		s.values.Zone = zoneNamed(value)
	case "standard_conforming_strings":
		s.tracker.View.Dialect.BackslashEscapes = value == "off"
	case "server_encoding":
		s.encoding.ServerASCII = value == "SQL_ASCII"
	case "client_encoding":
		s.encoding.Client = value
		s.values.ASCIIOnly = !s.encoding.IsUTF8()
	}
}

var zones = otter.Must(&otter.Options[string, *time.Location]{MaximumSize: 1000})

func zoneNamed(name string) *time.Location {
	zone, _ := zones.ComputeIfAbsent(name, func() (*time.Location, bool) {
		zone, _ := time.LoadLocation(name) // with a nil zone, timestamps without an offset count as unknown
		return zone, false
	})
	return zone
}
