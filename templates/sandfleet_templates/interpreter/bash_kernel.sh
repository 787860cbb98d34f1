# Runs bash cells. They share this shell, so its own names begin with __sf_, and it calls only builtins.
unset SANDFLEET_KERNEL
# Its own copies of the standard three. A cell reads nothing, and may redirect or close the others.
# The outputs are opened anew, or a program that makes its own non-blocking, as Node does, would do so to these.
exec 61<&0 62> /proc/self/fd/1 63> /proc/self/fd/2 < /dev/null
declare -A __sf_given __sf_hidden
__sf_cwd= __sf_mark= __sf_running= __sf_interrupted=

# No field needs an escape, and no message fills a line.
__sf_send() {
    local fd=$1 fields
    shift
    builtin printf -v fields '"%s"\t' "$@"
    builtin printf '%s\002%s\003\n' "$__sf_mark" "${fields%?}" >&"$fd"
}

# Only what has changed since the last cell is set, so that the cells' own changes stay.
__sf_enter() {
    local __sf_field __sf_name __sf_value
    local -A __sf_now=()
    builtin printf -v __sf_value %b "$1"
    if [[ $__sf_value != "$__sf_cwd" ]]; then
        [[ . -ef $__sf_value || $PWD == "$__sf_value" ]] || { mkdir -p -- "$__sf_value"; builtin cd -- "$__sf_value"; }
        __sf_cwd=$__sf_value
    fi
    shift
    __sf_hidden=()
    for __sf_field; do
        builtin printf -v __sf_value %b "${__sf_field#*=}"
        __sf_name=${__sf_field%%=*}
        __sf_name=${__sf_name:1}
        [[ $__sf_name == [A-Za-z_]* && $__sf_name != *[!A-Za-z0-9_]* ]] || continue
        if [[ $__sf_field == c* ]]; then
            __sf_hidden[$__sf_name]=${!__sf_name+=${!__sf_name}}
        else
            __sf_now[$__sf_name]=1
            [[ ${__sf_given[$__sf_name]-} != "=$__sf_value" ]] || continue
            __sf_given[$__sf_name]="=$__sf_value"
        fi
        export "$__sf_name=$__sf_value"
    done
    for __sf_name in "${!__sf_given[@]}"; do
        [[ ${__sf_now[$__sf_name]-} ]] || unset -v "$__sf_name" "__sf_given[$__sf_name]"
    done
}

__sf_leave() {
    local __sf_name
    for __sf_name in "${!__sf_hidden[@]}"; do
        if [[ ${__sf_hidden[$__sf_name]} ]]; then export "$__sf_name${__sf_hidden[$__sf_name]}"; else unset -v "$__sf_name"; fi
    done
    __sf_send 63 end
    if [[ $__sf_interrupted ]]; then
        __sf_send 62 end Interrupted 'the cell was interrupted' 'Interrupted: the cell was interrupted\n'
    elif [[ $__sf_status != 0 ]]; then
        __sf_send 62 end ExitStatus "$__sf_status" "ExitStatus: the cell ended with status $__sf_status\\n"
    else
        __sf_send 62 end
    fi
}

# A trap's own `return` would leave only one function. With extdebug, a DEBUG trap that gives 2 leaves each in turn.
__sf_unwind() { (( ${#BASH_SOURCE[@]} < 2 )) || return 2; }
__sf_interrupt='if [[ $__sf_running ]]; then __sf_interrupted=1; set +e; shopt -s extdebug; trap __sf_unwind DEBUG; fi'

trap "$__sf_interrupt" INT
while IFS=, builtin read -r -u 61 -a __sf_fields; do
    if [[ ! $__sf_mark ]]; then
        builtin printf -v __sf_mark %b "${__sf_fields[0]}"
        __sf_send 62 ready
    fi
    builtin printf -v __sf_code %b "${__sf_fields[2]}"
    __sf_enter "${__sf_fields[@]:3}"
    __sf_interrupted= __sf_running=1
    # The loop takes a stray `break`. The `&&` keeps a cell's `set -e` from acting on the status of `source` itself,
    # as after a last line `test -e x && ...`. With `builtin`, it does not turn `set -e` off inside the cell.
    for __sf_status in 0; do
        builtin source /proc/self/fd/60 60<<< "$__sf_code" 61<&- 62>&- 63>&- && { builtin :; } 2> /dev/null
    done
    { __sf_status=$? __sf_running=; set +eux; } 2> /dev/null
    if [[ $__sf_interrupted ]]; then trap - DEBUG; shopt -u extdebug; fi
    trap "$__sf_interrupt" INT
    __sf_leave
done
